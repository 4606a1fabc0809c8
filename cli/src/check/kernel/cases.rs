//! Each case: the memory that its kernel gets, and what it must find.

use std::sync::Arc;

use anyhow::{Result, ensure};
use farput::gpu::{Buffer, Platform};
use farput::{Device, Job, Symmetric};

use super::program::Program;

/// What one PE needs to run the kernels.
pub struct Rig<'a> {
    pub job: &'a Job,
    pub on_cpu: bool,
    pub platform: Arc<dyn Platform>,
    pub program: Program,
}

#[derive(Clone, Copy)]
pub struct Case {
    pub name: &'static str,
    kernel: &'static str,
    /// Whether all threads take tickets from one word. If not, blocks send each other messages.
    takes_tickets: bool,
}

const fn messages(name: &'static str, kernel: &'static str) -> Case {
    Case { name, kernel, takes_tickets: false }
}

const fn tickets(name: &'static str, kernel: &'static str) -> Case {
    Case { name, kernel, takes_tickets: true }
}

pub const CASES: &[Case] = &[
    messages("kernel/puts_and_gets_reach_peers", "transfers"),
    messages("kernel/a_signal_that_sets_follows_its_data", "signal_sets"),
    messages("kernel/a_signal_that_adds_follows_its_data", "signal_adds"),
    messages("kernel/a_fence_orders_a_flag_behind_data", "fence"),
    messages("kernel/a_channel_orders_a_signal_behind_data", "channel"),
    tickets("kernel/atomics_from_every_pe_on_one_word", "tickets_64"),
    tickets("kernel/atomics_from_every_pe_on_one_32_bit_word", "tickets_32"),
];

/// The words of the longest message: more than one staging buffer, and many packets.
const LENGTH: u64 = 5000;

/// As `scramble` in cases.cu.
fn scramble(seed: u64) -> u64 {
    let mixed = (seed + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    mixed ^ mixed >> 29
}

/// What one PE needs for one run of a kernel.
pub struct Trial<'a> {
    rig: &'a Rig<'a>,
    case: Case,
    words: &'a Symmetric<'a, u64>,
    findings: Buffer<u64>,
    outside: Buffer<u64>,
    /// A refused call stops a device, so each case has its own.
    device: Device<'a>,
}

impl Case {
    /// Twelve rounds combine each length with each kind of source memory, and fit in 4 MiB of heap.
    fn rounds(&self, rig: &Rig<'_>) -> u64 {
        match (self.takes_tickets, rig.on_cpu) {
            (true, true) => 100,
            (true, false) => 8,
            (false, _) => 12,
        }
    }

    /// How much symmetric memory its kernel needs.
    pub fn words(&self, rig: &Rig<'_>) -> usize {
        let each_block = (1 + self.rounds(rig)) * (1 + LENGTH);
        if self.takes_tickets { 1 } else { rig.program.grid().0 as usize * each_block as usize }
    }
}

impl<'a> Trial<'a> {
    /// `words` are zeros, as many as [`Case::words`] says.
    pub fn new(rig: &'a Rig<'a>, case: Case, words: &'a Symmetric<'a, u64>) -> Result<Self> {
        let (blocks, threads) = rig.program.grid();
        Ok(Self {
            rig,
            case,
            words,
            findings: Buffer::zeroed(&rig.platform, 3 * (blocks * threads) as usize)?,
            outside: Buffer::zeroed(&rig.platform, blocks as usize * LENGTH as usize)?,
            device: rig.job.device_on(&rig.platform)?,
        })
    }

    /// Runs this PE's kernel, and returns the sum of the scrambled tickets that it took.
    pub fn run(&self) -> Result<u64> {
        let Self { rig, case, device, .. } = self;
        let (findings, outside) = (self.findings.address(), self.outside.address());
        let (rounds, blocks) = (case.rounds(rig), rig.program.grid().0.into());
        let arguments = [findings, device.address(self.words)?, outside, rounds, LENGTH, blocks];
        // SAFETY: each array is as long as the kernel expects, and outlives it.
        unsafe { rig.program.run(case.kernel, device.handle(), arguments) }?;
        device.quiet()?;
        let findings = self.findings.to_vec()?;
        let sum =
            |nth| findings.iter().skip(nth).step_by(3).fold(0, |a, &b| u64::wrapping_add(a, b));
        let [failed_calls, wrong_values, fetched] = [0, 1, 2].map(sum);
        ensure!(failed_calls == 0, "{failed_calls} calls failed");
        ensure!(wrong_values == 0, "{wrong_values} words were wrong or late");
        Ok(fetched)
    }

    /// Checks what all PEs' runs returned.
    pub fn check(&self, fetched: &[u64]) -> Result<()> {
        let (blocks, threads) = self.rig.program.grid();
        let each_pe = u64::from(blocks * threads) * self.case.rounds(self.rig);
        let tickets = if self.case.takes_tickets { each_pe * fetched.len() as u64 } else { 0 };
        let expected = (0..tickets).map(scramble).fold(0, u64::wrapping_add);
        let holds = fetched.iter().copied().fold(0, u64::wrapping_add) == expected;
        ensure!(holds, "{tickets} adds of 1 did not each fetch another value, so some were lost");
        Ok(())
    }
}
