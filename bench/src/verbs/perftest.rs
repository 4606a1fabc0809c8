//! Running both sides of a `perftest` program on one port of this machine.

use std::net::{Ipv4Addr, TcpListener};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use farput_backend_ibverbs::Port;

/// The client is started again until the server listens.
const ATTEMPTS: usize = 20;
const BETWEEN_ATTEMPTS: Duration = Duration::from_millis(300);

pub struct Perftest<'a>(pub &'a Port);

/// A server process, which is killed when this is dropped.
struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

impl Perftest<'_> {
    /// The median time of an 8-byte write, in microseconds.
    pub fn latency(&self, trips: u64) -> Result<f64> {
        self.figure("ib_write_lat", 8, trips as usize, 4)
    }

    /// The average, in MiB/s.
    pub fn bandwidth(&self, bytes: usize, messages: usize) -> Result<f64> {
        self.figure("ib_write_bw", bytes, messages, 3)
    }

    /// The number in `column` of the row of results.
    fn figure(&self, program: &str, bytes: usize, count: usize, column: usize) -> Result<f64> {
        let Port { device, number, gids, mtu, .. } = self.0;
        let free = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
        let side = || {
            let mut command = Command::new(program);
            command.args(["--CPU-freq", "--ib-dev", device]).stdin(Stdio::null());
            command.args([format!("--ib-port={number}"), format!("--gid-index={}", gids[0].index)]);
            command.args([format!("--mtu={mtu}"), format!("--port={free}")]);
            command.args([format!("--size={bytes}"), format!("--iters={count}")]);
            command
        };
        let server = side().stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        let mut server = Server(server.with_context(|| format!("cannot start {program}"))?);
        let mut complaint = String::new();
        for _ in 0..ATTEMPTS {
            std::thread::sleep(BETWEEN_ATTEMPTS);
            let output = side().arg(Ipv4Addr::LOCALHOST.to_string()).output()?;
            if let Some(value) = find(&String::from_utf8_lossy(&output.stdout), bytes, column) {
                return Ok(value);
            }
            complaint = String::from_utf8_lossy(&output.stderr).trim().into();
            if server.0.try_wait()?.is_some() {
                break;
            }
        }
        bail!("{program} gave no figure: {complaint:?}")
    }
}

/// A column of the row that begins with the message size. A run that could not time itself gives
/// zero or infinity.
fn find(report: &str, bytes: usize, column: usize) -> Option<f64> {
    let first = bytes.to_string();
    let row = report.lines().find(|line| line.split_whitespace().next() == Some(&first))?;
    row.split_whitespace().nth(column)?.parse().ok().filter(|value: &f64| value.is_normal())
}

#[cfg(test)]
mod tests {
    use super::find;

    #[test]
    fn the_figure_is_taken_from_the_row_of_results() {
        let report = " Mtu : 4096[B]\n #bytes #iterations t_min t_max t_typical\n 8  1000  70.1  0.00  81.25\n";
        assert_eq!(
            [find(report, 8, 4), find(report, 8, 3), find(report, 64, 4)],
            [Some(81.25), None, None]
        );
    }
}
