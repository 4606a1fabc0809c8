//! Real launchers, and jobs across two machines. The machines are the network namespaces `a` and
//! `b`, which `scripts/checks/45-cluster` sets up along with Slurm.

use std::fs::File;
use std::os::fd::AsFd;
use std::process::Command;

use farput::{Backend, Bootstrap, Builder, CoreError, Job, UniqueId};
use farput_test_support::pes::*;
use rustix::process::Signal;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

const SECRET: &str = "FARPUT_SECRET=correct horse battery staple";
const ROOT: &str = "FARPUT_ROOT_ADDRESS=a";
const OPEN_MPI: &str = "mpirun.openmpi --allow-run-as-root --oversubscribe";

/// What stands in for `ssh`.
const REMOTE_SHELL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cluster/remote-shell");

fn enter(machine: &str) {
    let namespace = File::open(format!("/run/netns/{machine}")).unwrap();
    move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
}

fn builder() -> Builder {
    Builder::new().heap_size(1 << 20).backend(Backend::Tcp)
}

fn start() -> farput::Result<Job> {
    builder().start()
}

/// In a PE: starts twice, and says where it stands.
fn introduce() {
    introduce_by(start);
}

fn introduce_by(start: fn() -> farput::Result<Job>) {
    if std::env::var("LATE_RANK").is_ok_and(|late| std::env::var("SLURM_PROCID") == Ok(late)) {
        std::thread::sleep(std::time::Duration::from_secs(3));
    }
    for _ in 0..2 {
        match start() {
            Ok(job) => {
                pass_round(job.context()).unwrap();
                say(format_args!("PE {} is local PE {}", job.context().pe(), job.local_rank()));
            }
            Err(error) => return say(error),
        }
    }
}

/// The words that run a command on `machine`, with these variables.
fn at<'a>(machine: &'a str, variables: &[&'a str]) -> Vec<&'a str> {
    [&[REMOTE_SHELL, "--direct", machine, "env"], variables].concat()
}

fn on(machine: &str, launcher: &str, variables: &[&str]) -> Command {
    under(&[at(machine, variables), launcher.split_whitespace().collect()].concat())
}

/// Runs `commands` together, and expects PEs whose local ranks are `local`.
fn expect(commands: Vec<Command>, local: &[usize]) {
    let mut launchers = start_all(commands);
    let mut heard: Vec<_> = launchers.iter_mut().flat_map(Pe::hear_all).collect();
    heard.sort_unstable();
    let line = |(pe, local)| vec![format!("PE {pe} is local PE {local}"); 2];
    assert_eq!(heard, local.iter().enumerate().flat_map(line).collect::<Vec<_>>());
    finish_all(launchers);
}

const ONE_MACHINE: &[usize] = &[0, 1, 2];
const TWO_MACHINES: &[usize] = &[0, 1, 0, 1];

#[test]
#[ignore = "needs the cluster of scripts/checks/45-cluster"]
fn open_mpi_starts_jobs() {
    if is_pe() {
        return introduce();
    }
    expect(vec![on("a", &format!("{OPEN_MPI} -n 3"), &[])], ONE_MACHINE);
    let far = format!("{OPEN_MPI} --mca plm_rsh_agent {REMOTE_SHELL} -H a:2,b:2 -n 4");
    expect(vec![on("a", &far, &[])], TWO_MACHINES);
}

#[test]
#[ignore = "needs the cluster of scripts/checks/45-cluster"]
fn mpich_starts_jobs() {
    if is_pe() {
        return introduce();
    }
    expect(vec![on("a", "mpirun.mpich -n 3", &[])], ONE_MACHINE);
    let far =
        format!("mpirun.mpich -launcher rsh -launcher-exec {REMOTE_SHELL} -hosts a:2,b:2 -n 4");
    expect(vec![on("a", &far, &[])], TWO_MACHINES);
}

#[test]
#[ignore = "needs the cluster of scripts/checks/45-cluster"]
fn a_program_that_calls_mpi_initialises_the_two_in_either_order() {
    if is_pe() {
        let name = std::ffi::CString::new(std::env::var("LIBRARY").unwrap()).unwrap();
        let farput_is_first = std::env::var("FIRST").unwrap() == "farput";
        // SAFETY: the library is MPI's, and these are the standard's signatures.
        unsafe {
            let library = libc::dlopen(name.as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL);
            let find = |name: &std::ffi::CStr| libc::dlsym(library, name.as_ptr());
            let init: extern "C" fn(usize, usize) -> i32 = std::mem::transmute(find(c"MPI_Init"));
            let finalize: extern "C" fn() -> i32 = std::mem::transmute(find(c"MPI_Finalize"));
            farput_is_first.then(introduce);
            assert_eq!(init(0, 0), 0);
            (!farput_is_first).then(introduce);
            return assert_eq!(finalize(), 0);
        }
    }
    let hydra =
        format!("mpirun.mpich -launcher rsh -launcher-exec {REMOTE_SHELL} -hosts a,b -n 2 env");
    let open_mpi = format!("{OPEN_MPI} --mca plm_rsh_agent {REMOTE_SHELL} -H a,b -n 2 env");
    let mpich = "LIBRARY=libmpich.so.12";
    for (launcher, library, first) in [
        (&*hydra, mpich, "farput"),
        (&hydra, mpich, "mpi"),
        (&open_mpi, "LIBRARY=libmpi.so.40", "farput"),
        (&open_mpi, "LIBRARY=libmpi.so.40", "mpi"),
        ("srun --mpi=pmi2 -N 2 -n 2 env", mpich, "mpi"),
    ] {
        expect(vec![on("a", &format!("{launcher} {library} FIRST={first}"), &[])], &[0, 0]);
    }
}

#[test]
#[ignore = "needs the cluster of scripts/checks/45-cluster"]
fn the_innermost_of_two_launchers_starts_the_job() {
    if is_pe() {
        return introduce();
    }
    let by_hand = "env FARPUT_RANK=0 FARPUT_SIZE=1";
    // The shell stays, as a script or a PE that starts a job of its own would.
    let shell = ["sh", "-c", r#""$@" && true"#, "sh"];
    for (outer, inner) in [
        (by_hand, &*format!("{OPEN_MPI} -n 3")),
        ("srun -n 1", "mpirun.mpich -launcher fork -n 3"),
        (&format!("{OPEN_MPI} -n 1"), "srun --mpi=none -N 1 -n 3"),
        ("mpirun.mpich -n 1", "srun --mpi=pmi2 -N 1 -n 3"),
    ] {
        let words = outer.split(' ').chain(shell).chain(inner.split(' '));
        expect(vec![under(&[at("a", &[]), words.collect()].concat())], ONE_MACHINE);
    }
}

#[test]
#[ignore = "needs the cluster of scripts/checks/45-cluster"]
fn pes_in_namespaces_of_their_own_share_memory() {
    if is_pe() {
        return introduce_by(Job::start);
    }
    let own = "unshare --user --map-root-user --pid --fork --mount-proc";
    for launcher in [OPEN_MPI, "mpirun.mpich"] {
        expect(vec![on("a", &format!("{launcher} -n 3 {own}"), &[])], ONE_MACHINE);
    }
    // Without root's rights, only as many descriptors can be in transit as a process may have open.
    let limited = [vec!["prlimit", "--nofile=32"], own.split(' ').collect()].concat();
    let pes = by_hand_under(10, |_| at("a", &limited));
    expect(pes, &(0..10).collect::<Vec<_>>());
}

#[test]
#[ignore = "needs the cluster of scripts/checks/45-cluster"]
fn the_name_of_the_root_may_come_late() {
    if is_pe() {
        return introduce();
    }
    let name_it = std::thread::spawn(|| {
        std::thread::sleep(std::time::Duration::from_secs(1));
        // The cluster has this file in place of /etc/hosts.
        let mut hosts = File::options().append(true).open("/run/hosts").unwrap();
        std::io::Write::write_all(&mut hosts, b"10.0.0.1 late\n").unwrap();
    });
    expect(across(&["FARPUT_ROOT_ADDRESS=late", SECRET]), TWO_MACHINES);
    name_it.join().unwrap();
}

#[test]
#[ignore = "needs the cluster of scripts/checks/45-cluster"]
fn torchrun_starts_jobs() {
    if is_pe() {
        return introduce();
    }
    // Debian's torchrun fails on its own defaults for the last two options.
    let torchrun = "torchrun --no_python --monitor_interval 0.1 --redirects 1 --tee 1";
    expect(vec![on("a", &format!("{torchrun} --nproc_per_node 3"), &[])], ONE_MACHINE);
    let node = |(rank, machine)| {
        let options = format!("--nnodes 2 --node_rank {rank} --master_addr a --nproc_per_node 2");
        on(machine, &format!("{torchrun} {options}"), &[SECRET])
    };
    expect([(0, "a"), (1, "b")].map(node).into(), TWO_MACHINES);
}

#[test]
#[ignore = "needs the cluster of scripts/checks/45-cluster"]
fn srun_starts_jobs() {
    if is_pe() {
        return introduce();
    }
    let srun = |mpi: &str, shape: &str, more| on("a", &format!("srun --mpi={mpi} {shape}"), more);
    for (mpi, needs) in [("none", &[SECRET][..]), ("pmi2", &[]), ("pmix", &["LATE_RANK=0"])] {
        expect(vec![srun(mpi, "-N 1 -n 3", &[])], ONE_MACHINE);
        expect(vec![srun(mpi, "-N 2 --ntasks-per-node 2", needs)], TWO_MACHINES);
    }
    let heard = Pe::start(&mut srun("none", "-N 2 -n 2", &[])).hear_all();
    assert_eq!(heard.iter().filter(|line| line.contains("set FARPUT_SECRET")).count(), 2);
}

/// Four PEs, the first two on `a`.
fn across(settings: &[&'static str]) -> Vec<Command> {
    by_hand_under(4, |rank| at(if rank < 2 { "a" } else { "b" }, settings))
}

#[test]
#[ignore = "needs the cluster of scripts/checks/45-cluster"]
fn a_setting_selects_the_interface() {
    if is_pe() {
        let job = start().unwrap();
        // The second link has only IPv6.
        let links = Command::new("ss").args(["-Htnp", "state", "established"]).output().unwrap();
        let mine = format!("pid={},", std::process::id());
        let links = String::from_utf8(links.stdout).unwrap();
        let own = links.lines().filter(|link| link.contains(&mine));
        let (second, other): (Vec<_>, Vec<_>) = own.partition(|link| link.contains("[fd00:"));
        say(format_args!("{} {}", !second.is_empty(), !other.is_empty()));
        return job.finish().unwrap();
    }
    for (interface, links) in
        [("FARPUT_INTERFACE=", "false true"), ("FARPUT_INTERFACE=second", "true false")]
    {
        let mut pes = start_all(across(&[ROOT, SECRET, interface]));
        pes.iter_mut().for_each(|pe| assert_eq!(pe.hear(), links));
        finish_all(pes);
    }
}

#[test]
#[ignore = "needs the cluster of scripts/checks/45-cluster"]
fn machines_meet_over_ipv6() {
    if is_pe() {
        return introduce();
    }
    expect(across(&["FARPUT_ROOT_ADDRESS=[fd00::1]:7000", SECRET]), TWO_MACHINES);
}

#[test]
#[ignore = "needs the cluster of scripts/checks/45-cluster"]
fn a_job_that_no_backend_fits_gives_the_reason_of_each() {
    if is_pe() {
        return say(Builder::new().heap(farput::HeapKind::Device).start().unwrap_err());
    }
    for mut pe in start_all(across(&[ROOT, SECRET])) {
        let message = pe.hear();
        for part in ["ipc: the job spans machines", "ibverbs: ", "ro-mpi: ", "FARPUT_HEAP=host"] {
            assert!(message.contains(part), "{message}");
        }
    }
}

/// In a PE: starts, and expects PE 3 to fail.
fn outlive_pe_3() {
    let job = start().unwrap();
    pass_round(job.context()).unwrap();
    say("ready");
    match rank() {
        0 => assert_eq!(job.context().barrier_all(), Err(CoreError::PeerFailed { pe: 3 })),
        _ => drop(listen()),
    }
}

#[test]
#[ignore = "needs the cluster of scripts/checks/45-cluster"]
fn a_death_on_another_machine_is_named() {
    if is_pe() {
        return outlive_pe_3();
    }
    let mut pes = start_until_ready(across(&[ROOT, SECRET]));
    pes[3].signal(Signal::KILL);
    pes.remove(0).finish();
}

#[test]
#[ignore = "needs the cluster of scripts/checks/45-cluster"]
fn a_machine_that_falls_silent_has_failed() {
    if is_pe() {
        return outlive_pe_3();
    }
    let settings = [ROOT, SECRET, "FARPUT_INTERFACE=frail"];
    let wrapper = |rank| at(if rank < 3 { "a" } else { "b" }, &settings);
    let mut pes = start_until_ready(by_hand_under(4, wrapper));
    let unplug = Command::new("ip").args("-n b address flush dev frail".split(' ')).status();
    assert!(unplug.unwrap().success());
    pes.remove(0).finish();
}

#[test]
#[ignore = "needs the cluster of scripts/checks/45-cluster"]
fn survivors_shrink_without_the_leaders_or_the_roots_machine() {
    if is_pe() {
        let job = Builder::new().heap_size(1 << 20).start().unwrap();
        pass_round(job.context()).unwrap();
        say("ready");
        while job.context().failed_pes().count() < 2 {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        let job = job.shrink(None).unwrap().job;
        pass_round(job.context()).unwrap();
        say(format_args!("PE {} is local PE {}", job.context().pe(), job.local_rank()));
        return job.finish().unwrap();
    }
    for (victims, local) in [([2, 0], [0, 0]), ([1, 0], [0, 1])] {
        let mut pes = start_until_ready(across(&[ROOT, SECRET]));
        drop(victims.map(|pe| pes.remove(pe)));
        for (pe, process) in pes.iter_mut().enumerate() {
            assert_eq!(process.hear(), format!("PE {pe} is local PE {}", local[pe]));
        }
        finish_all(pes);
    }
}

#[test]
#[ignore = "needs the cluster of scripts/checks/45-cluster"]
fn news_finds_a_way_past_stopped_pes_on_both_machines() {
    // Each PE at first has links only to the two or three nearest to its place on the other machine.
    const EACH: usize = 17;
    const VICTIM: usize = EACH + 4;
    if is_pe() {
        let job = start().unwrap();
        pass_round(job.context()).unwrap();
        say("ready");
        listen();
        return assert_eq!(job.context().barrier_all(), Err(CoreError::PeerFailed { pe: VICTIM }));
    }
    let wrapper = |rank| at(if rank < EACH { "a" } else { "b" }, &[ROOT, SECRET]);
    let mut pes = start_until_ready(by_hand_under(2 * EACH, wrapper));
    pes[1..].iter().for_each(|pe| pe.signal(Signal::STOP));
    pes[VICTIM].signal(Signal::KILL);
    pes[0].tell("go on");
    pes.remove(0).finish();
}

/// An application's own bootstrap, which here is another job's.
struct Own(std::sync::Arc<Job>);

impl Bootstrap for Own {
    fn rank(&self) -> usize {
        self.0.context().pe()
    }

    fn size(&self) -> usize {
        self.0.context().size()
    }

    fn all_gather(&mut self, mine: &[u8], all: &mut [u8]) -> Result<(), CoreError> {
        let pe = self.0.context();
        pe.bootstrap(&pe.team_world()).all_gather(mine, all)
    }
}

#[test]
#[ignore = "needs the cluster of scripts/checks/45-cluster"]
fn a_unique_id_and_an_own_bootstrap_span_machines() {
    enter("a");
    let (local, networked) = (UniqueId::local().unwrap(), UniqueId::networked().unwrap());
    std::thread::scope(|scope| {
        for (rank, machine) in ["b", "a", "b"].into_iter().enumerate() {
            scope.spawn(move || {
                enter(machine);
                let first = builder().start_with_id(networked, rank, 3);
                let first = std::sync::Arc::new(first.unwrap());
                let second = builder().start_with_bootstrap(Own(first.clone()));
                pass_round(second.unwrap().context()).unwrap();
            });
        }
    });
    enter("b");
    let message = Builder::new().start_with_id(local, 1, 2).unwrap_err().to_string();
    assert!(message.contains("UniqueId::networked"), "{message}");
}

#[test]
#[ignore = "needs the cluster of scripts/checks/45-cluster"]
fn one_machine_needs_no_network_name_or_dev_shm() {
    if is_pe() {
        let job = Job::start().unwrap();
        let big = job.context().alloc::<u8>(100 << 20).unwrap();
        job.context().put(&big, &vec![1; 100 << 20], 1 - rank()).unwrap();
        pass_round(job.context()).unwrap();
        return job.finish().unwrap();
    }
    let pair = r#"FARPUT_SIZE=2 FARPUT_RANK=0 "$@" & FARPUT_SIZE=2 FARPUT_RANK=1 "$@" && wait $!"#;
    for machine in [
        "true",
        "ip link set lo up",
        "ip link set lo up && ip address del 127.0.0.1/8 dev lo",
        "hostname no-such-host.invalid",
        "mount -t tmpfs -o size=64m none /dev/shm",
    ] {
        let script = format!("{machine} || exit; {pair}");
        let mut command =
            under(&["unshare", "--net", "--uts", "--mount", "sh", "-c", &script, "sh"]);
        Pe::start(command.env("FARPUT_JOB", "pair")).finish();
    }
}

#[test]
#[ignore = "needs the cluster of scripts/checks/45-cluster"]
fn a_job_on_one_machine_opens_no_port_even_while_it_starts() {
    if is_pe() {
        return drop(Job::start());
    }
    let mut commands = by_hand_under(2, |_| vec!["unshare", "--net"]);
    let lone = Pe::start(&mut commands[0]);
    let sockets = |kind: &str| {
        let table = std::fs::read_to_string(format!("/proc/{}/net/{kind}", lone.child.id()));
        table.unwrap().lines().skip(1).map(str::to_owned).collect::<Vec<_>>()
    };
    // Two names hold its rank and two are its own listeners. The meeting's comes last.
    while sockets("unix").iter().filter(|socket| socket.contains("@farput-")).count() < 5 {
        std::thread::yield_now();
    }
    assert_eq!(["tcp", "tcp6", "udp", "udp6"].map(sockets).concat(), [""; 0]);
}
