//! `oshrun`, which is this command under another name: `farput run`, with the options that other
//! OpenSHMEM launchers take.

mod hosts;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context as _, Result, bail, ensure};
use clap::{CommandFactory, Parser};
use rustix::fs::{Access, access};

/// The names under which this command is `oshrun`.
const NAMES: [&str; 2] = ["oshrun", "shmemrun"];

/// Starts PROGRAM as several PEs on this machine. Across machines, use mpirun or srun.
#[derive(Parser)]
#[command(name = "farput", bin_name = "oshrun", version, args_override_self = true)]
#[command(after_help = "Each option takes one dash or two. These are accepted, with no effect: \
    --oversubscribe, --allow-run-as-root, --use-hwthread-cpus, --rank-by, --report-bindings, --mca, \
    --genvall, --quiet.")]
struct Options {
    /// How many PEs [default: one for each core]
    #[arg(short, long, visible_short_alias = 'c', value_name = "N", value_parser = crate::run::pe_count)]
    np: Option<usize>,

    /// How many PEs on this machine, which is all of them
    #[arg(short = 'N', long, visible_alias = "ppn", value_name = "N", value_parser = crate::run::pe_count)]
    npernode: Option<usize>,

    /// The same, as ppr:N:node. Any other mapping has no effect
    #[arg(long, value_name = "MAPPING")]
    map_by: Option<String>,

    /// Accepted if it names only this machine. Its slots are the default number of PEs
    #[arg(short = 'H', long, visible_alias = "hosts", value_name = "LIST")]
    host: Vec<String>,

    /// Set a variable. All others are inherited, so a NAME alone changes nothing
    #[arg(short = 'x', long = "export", value_name = "NAME[=VALUE]")]
    exports: Vec<OsString>,

    /// Set a variable
    #[arg(long, visible_alias = "genv", num_args = 2, value_names = ["NAME", "VALUE"], allow_hyphen_values = true)]
    env: Vec<OsString>,

    /// Start in this folder
    #[arg(long, alias = "wd", value_name = "DIR", allow_hyphen_values = true)]
    wdir: Option<PathBuf>,

    /// Bind each PE to its share of the cores
    #[arg(long, alias = "bind-to-core", overrides_with = "bind_to")]
    bind: bool,

    /// The same, unless WHAT is none
    #[arg(long, value_name = "WHAT")]
    bind_to: Option<String>,

    /// Start each line of output with its PE's number
    #[arg(short, long, visible_aliases = ["tag-output", "prepend-rank"])]
    label: bool,

    /// After this long, show what the PEs are waiting for, and end the job with status 124
    #[arg(long, value_name = "SECONDS")]
    timeout: Option<OsString>,

    /// As for `farput run`
    #[arg(long, value_name = "NAME")]
    backend: Option<OsString>,

    /// As for `farput run`
    #[arg(long, value_name = "LIST")]
    cores: Option<OsString>,

    /// As for `farput run`
    #[arg(long, value_name = "TIME")]
    grace: Option<OsString>,

    /// As for `farput run`
    #[arg(long, value_name = "PROGRAM")]
    mpirun: Option<OsString>,

    #[arg(short = 'f', long, alias = "machinefile", hide = true)]
    hostfile: Option<OsString>,

    #[arg(short = 'q', long = "quiet", hide = true)]
    #[arg(aliases = ["oversubscribe", "allow-run-as-root", "use-hwthread-cpus", "report-bindings", "genvall"])]
    _ignored_flag: bool,

    #[arg(long = "rank-by", hide = true)]
    _ignored_value: Option<OsString>,

    #[arg(long = "mca", aliases = ["gmca", "omca", "prtemca", "pmixmca"], hide = true)]
    #[arg(num_args = 2, allow_hyphen_values = true)]
    _ignored_pairs: Vec<OsString>,

    /// The program, and its arguments
    #[arg(value_name = "PROGRAM")]
    program: Vec<OsString>,
}

/// Whether `name`, the first word of the command line, makes this command `oshrun`.
pub fn is_called(name: &OsStr) -> bool {
    Path::new(name).file_name().is_some_and(|name| NAMES.iter().any(|known| name == *known))
}

/// Replaces this process with `farput run`. It returns only if the command line is wrong.
pub fn run(arguments: Vec<OsString>) -> ExitCode {
    let command = respell(arguments).and_then(|words| Options::parse_from(words).into_command());
    let error = command.map_or_else(|error| error, |mut command| command.exec().into());
    crate::output::say_as("oshrun", format_args!("{error:#}"));
    ExitCode::from(2)
}

/// Gives each option the spelling that clap reads. Launchers write a long option with one dash or
/// two, and clap would take `-np` for `-n p`. The program's own arguments stay as they are.
fn respell(arguments: Vec<OsString>) -> Result<Vec<OsString>> {
    let mut parser = Options::command();
    parser.build();
    let mut arguments = arguments.into_iter().peekable();
    let mut words = Vec::from_iter(arguments.next());
    while let Some(word) = arguments.next_if(|word| word.len() > 1 && word.as_bytes()[0] == b'-') {
        if word == "--" {
            break;
        }
        let (typed, attached) = split_attached_value(&word);
        let name = typed.strip_prefix("--").unwrap_or(&typed[1..]);
        let option = parser.get_arguments().find(|option| {
            let shorts = option.get_short_and_visible_aliases().unwrap_or_default();
            let mut longs = option.get_all_aliases().into_iter().flatten().chain(option.get_long());
            longs.any(|long| long == name) || shorts.iter().any(|short| short.to_string() == name)
        });
        let option =
            option.with_context(|| format!("there is no option '{typed}': see oshrun --help"))?;
        let count = option.get_num_args().map_or(0, |range| range.min_values());
        ensure!(count > 0 || attached.is_none(), "{typed} takes no value: see oshrun --help");
        let values: Vec<_> = attached.into_iter().chain(&mut arguments).take(count).collect();
        ensure!(values.len() == count, "{typed} lacks its value: see oshrun --help");
        words.push(format!("--{}", option.get_long().unwrap_or(name)).into());
        words.extend(values);
    }
    Ok(words.into_iter().chain(["--".into()]).chain(arguments).collect())
}

/// Splits `-name=value`, `-n4` or `-np4` into the option and its value.
fn split_attached_value(word: &OsStr) -> (String, Option<OsString>) {
    if let Some((option, value)) = split_at_equals(word) {
        return (option.to_string_lossy().into(), Some(value.into()));
    }
    let word = word.to_string_lossy();
    match word.trim_end_matches(|c: char| c.is_ascii_digit()) {
        option @ ("-n" | "-np") if option != word => {
            (option.into(), Some(word[option.len()..].into()))
        }
        _ => (word.into(), None),
    }
}

fn split_at_equals(word: &OsStr) -> Option<(&OsStr, &OsStr)> {
    let mut parts = word.as_bytes().splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
    parts.next().zip(parts.next())
}

impl Options {
    fn into_command(self) -> Result<Command> {
        ensure!(
            self.hostfile.is_none(),
            "it starts PEs on this machine only: for a host file, use mpirun or srun"
        );
        let count = self.count()?;
        let Some((program, arguments)) = self.program.split_first() else {
            bail!("no program was given: see oshrun --help");
        };
        let starts_another = |pair: &[OsString]| {
            pair[0] == ":" && ["-n", "-np", "--np"].iter().any(|count| pair[1] == *count)
        };
        ensure!(
            !arguments.windows(2).any(starts_another),
            "a job has one program, and ':' names another: use mpirun"
        );

        let farput = std::env::current_exe().context("finding the farput command")?;
        let mut command = Command::new(farput);
        if let Some(folder) = &self.wdir {
            std::env::set_current_dir(folder)
                .with_context(|| format!("cannot enter the folder '{}'", folder.display()))?;
            command.env("PWD", std::env::current_dir()?);
        }
        let pairs = self.env.chunks(2).map(|pair| (&*pair[0], &*pair[1]));
        for (name, value) in
            pairs.chain(self.exports.iter().filter_map(|word| split_at_equals(word)))
        {
            ensure!(is_variable_name(name), "'{}' is not a variable's name", name.display());
            command.env(name, value);
        }

        let binds =
            self.bind_to.map_or(self.bind, |what| !what.trim().eq_ignore_ascii_case("none"));
        command.args(["run", "--np", &count.to_string()]);
        command.args(binds.then_some("--bind")).args(self.label.then_some("--label"));
        for (option, value) in [
            ("--backend=", self.backend),
            ("--cores=", self.cores),
            ("--grace=", self.grace),
            ("--mpirun=", self.mpirun),
            ("--timeout=", self.timeout),
        ] {
            command.args(value.map(|value| OsString::from_iter([option.into(), value])));
        }
        command.arg("--").arg(find_program(program)).args(arguments);
        Ok(command)
    }

    /// How many PEs to start.
    fn count(&self) -> Result<usize> {
        let slots =
            self.host.iter().try_fold(None, |_, list| hosts::count_slots(list).map(Some))?;
        let mapped = || {
            let (count, unit) = self.map_by.as_ref()?.strip_prefix("ppr:")?.split_once(':')?;
            count.parse().ok().filter(|_| unit.starts_with("node"))
        };
        let per_machine = self.npernode.or_else(mapped);
        if let Some((count, most)) = self.np.zip(per_machine).filter(|(count, most)| count > most) {
            bail!("{count} PEs at {most} a machine need several machines: use mpirun or srun");
        }
        match self.np.or(per_machine).or(slots) {
            Some(count) => Ok(count),
            None => Ok(farput_bench::launch::usable_cores(None)?.len()),
        }
    }
}

fn is_variable_name(name: &OsStr) -> bool {
    let name = name.as_bytes();
    name.first().is_some_and(|first| !first.is_ascii_digit())
        && name.iter().all(|byte| byte.is_ascii_alphanumeric() || *byte == b'_')
}

/// Like `mpirun`, this looks in the working folder for a program that is not on `PATH`.
fn find_program(program: &OsStr) -> PathBuf {
    let can_run = |path: PathBuf| path.is_file() && access(&path, Access::EXEC_OK).is_ok();
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    let is_only_here = !program.as_bytes().contains(&b'/')
        && Path::new(program).is_file()
        && !std::env::split_paths(&search_path).any(|folder| can_run(folder.join(program)));
    if is_only_here { Path::new(".").join(program) } else { program.into() }
}
