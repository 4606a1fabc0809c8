//! Running a test's body as the ranks of a job.

use std::env;
use std::process::{Command, Stdio};

use farput::{Backend, Builder};

const IS_RANK: &str = "MPI_TEST_RANKS";
/// What `timeout` exits with.
const TIMED_OUT: i32 = 124;

/// A job whose every operation goes through MPI.
pub fn builder() -> Builder {
    Builder::new().backend(Backend::RoMpi).shared_memory(false).heap_size(8 << 20)
}

/// Whether this runs within `scripts/two-hosts`.
pub fn has_two_hosts() -> bool {
    env::var_os("TWO_HOSTS_LINK").is_some()
}

pub struct Launch {
    command: Command,
    ranks: usize,
}

impl Launch {
    /// The calling test, on this many ranks.
    pub fn of(ranks: usize) -> Self {
        let launcher = env::var("MPIRUN").unwrap_or("mpirun".into());
        let mut command = Command::new("timeout");
        command.args(["-k", "20", "240"]).args(launcher.split_whitespace());
        command.args(["-n", &ranks.to_string()]).arg(env::current_exe().unwrap());
        command.args(["--exact", std::thread::current().name().unwrap()]);
        command.args(["--include-ignored", "--nocapture", "--test-threads=1"]).stdin(Stdio::null());
        // What any Open MPI program needs as root, on few cores and with no outside network.
        command.envs([
            ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
            ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
            ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
        ]);
        if !has_two_hosts() {
            command.env("OMPI_MCA_oob_tcp_if_include", "lo").env("UCX_NET_DEVICES", "lo");
        }
        // Open MPI passes only its own variables on to other machines.
        command.env(IS_RANK, "1").env("OMPI_MCA_mca_base_env_list", IS_RANK);
        Self { command, ranks }
    }

    /// Makes operations wait for their target's MPI calls, even on one machine.
    pub fn like_a_network(mut self) -> Self {
        if farput::mpi::library_version().starts_with("Open MPI v4") {
            self.command.env("OMPI_MCA_osc", "pt2pt");
        }
        self.command.env("MPIR_CVAR_NOLOCAL", "1");
        self
    }

    /// Gives the launcher's status and all output, or, in a rank, runs `body` and gives nothing.
    pub fn outcome(mut self, body: impl FnOnce()) -> Option<(i32, String)> {
        if env::var_os(IS_RANK).is_some() {
            body();
            println!("a rank is done");
            return None;
        }
        let output = self.command.output().unwrap();
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        let status = output.status.code().unwrap_or(-1);
        assert_ne!(status, TIMED_OUT, "the job hung:\n{text}");
        Some((status, text))
    }

    /// Every rank must get to the end of `body`, and the job must end well.
    pub fn run(self, body: impl FnOnce()) {
        let ranks = self.ranks;
        if let Some((status, text)) = self.outcome(body) {
            assert_eq!((status, text.matches("a rank is done").count()), (0, ranks), "{text}");
        }
    }
}
