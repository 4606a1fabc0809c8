//! The command under the name `oshrun`, with shell scripts as its PEs.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

/// Runs `oshrun OPTIONS PROGRAM...`, and returns its status and all that it printed.
fn oshrun(options: &str, program: &[&str]) -> (i32, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_farput"));
    command.arg0("/some/bin/oshrun").args(options.split(' ')).args(program);
    let output = command.env("HOSTNAME", "Node7").env("KEPT", "kept").output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (output.status.code().unwrap(), text)
}

#[test]
fn each_launchers_way_to_give_the_count_works() {
    for count in [
        "-n 2",
        "--np=2",
        "-np2",
        "-np 5 --n 2",
        "-N 2",
        "-H localhost:2",
        "-hosts 127.0.0.1,[::1]",
        "-H node7.lab.example:2",
        "--map-by ppr:2:node:PE=1",
        "--allow-run-as-root --oversubscribe --mca btl self -mca x -1 --bind-to core -ppn 4 -c 2 --",
    ] {
        assert_eq!(oshrun(count, &["printenv", "FARPUT_SIZE"]), (0, "2\n2\n".into()), "{count}");
    }
}

#[test]
fn variables_and_arguments_reach_the_program_as_text() {
    let options = "-np 1 --tag-output -l -x A=$b;c=d -genv B -e -x KEPT -wdir /";
    let script = r#"echo "$A|$B|$KEPT|$PWD|$0""#;
    assert_eq!(oshrun(options, &["sh", "-c", script, "-np"]).1, "[0] $b;c=d|-e|kept|/|-np\n");
}

#[test]
fn the_last_option_decides_whether_pes_are_bound() {
    let cores =
        |options: &str| oshrun(options, &["grep", "Cpus_allowed_list", "/proc/self/status"]).1;
    let is_one_core = |line: &str| !line.contains(['-', ',']);
    let many = farput_bench::launch::usable_cores(None).unwrap().len();
    let (bound, unbound) = (format!("-n {many} --bind-to none --bind"), format!("-n {many}"));
    assert_eq!(cores(&bound).lines().filter(|line| is_one_core(line)).count(), many);
    let undone = format!("-n {many} --bind --bind-to NONE");
    assert_eq!(cores(&undone), cores(&unbound));
}

#[test]
fn a_program_in_the_working_folder_is_found_unless_it_is_on_the_path() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["only-here", "true"] {
        // A shell writes them. A child that another test forks would inherit a file that is open here.
        let path = folder.path().join(name);
        let write = r#"printf '#!/bin/sh\necho here\n' >"$0""#;
        assert!(Command::new("sh").args(["-c", write]).arg(&path).status().unwrap().success());
        std::fs::set_permissions(path, PermissionsExt::from_mode(0o755)).unwrap();
    }
    let run = |name| oshrun("-n 1 -wdir", &[folder.path().to_str().unwrap(), name]);
    assert_eq!([run("only-here"), run("true")], [(0, "here\n".into()), (0, String::new())]);
}

#[test]
fn the_status_is_the_programs_or_that_of_a_timeout() {
    assert_eq!(oshrun("-np 2", &["sh", "-c", "exit 7"]).0, 7);
    assert_eq!(oshrun("-np 2 --timeout 0.2", &["sleep", "1000"]).0, 124);
    assert_eq!(oshrun("-version", &[]), (0, format!("farput {}\n", env!("CARGO_PKG_VERSION"))));
}

#[test]
fn what_it_cannot_do_is_refused_with_the_cause() {
    for (line, cause) in [
        ("-H localhost,elsewhere true", "not on 'elsewhere'"),
        ("-H localhost.far true", "not on 'localhost.far'"),
        ("-hostfile hosts true", "this machine only"),
        ("-np 4 -ppn 2 true", "several machines"),
        ("-np 1 true : -np 1 true", "one program"),
        ("--fast true", "no option '--fast'"),
        ("-np", "lacks its value"),
        ("-np 0 true", "--np"),
        ("-np 1", "no program"),
        ("-x 1A=b true", "'1A' is not a variable's name"),
        ("-wdir /dev/null true", "cannot enter"),
    ] {
        let (status, said) = oshrun(line, &[]);
        assert!(status == 2 && said.contains(cause), "{line}: {status}, {said}");
    }
}
