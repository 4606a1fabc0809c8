//! A communicator's collectives, on every kind of link and on mixtures of them.

mod cases;
mod faults;
mod grid;
mod host;
mod traffic;
mod untyped;

use std::sync::{Arc, OnceLock};

use farput::gpu::{Kernels, REDUCE_SOURCE};
use farput::{Builder, Communicator, CommunicatorOnStream, CommunicatorOptions, Team, Topology};

use crate::form::Rig;
use crate::streams::queue::{OnCpu, Queue, compile_for_cpu};
use crate::{Outcome, Suite, network};

pub const GRID_SOURCE: &str = include_str!("../../grid.cu");

/// The workspace on CPU threads. It is small, so that arrays of modest size take every algorithm
/// and several steps.
const SMALL_WORKSPACE: usize = 2 << 20;

/// The communicator's kernels and the test's own, as plain C++.
fn on_cpu() -> Outcome<&'static Arc<OnCpu>> {
    static KERNELS: OnceLock<Outcome<Arc<OnCpu>>> = OnceLock::new();
    let source = [Communicator::SOURCE, REDUCE_SOURCE, GRID_SOURCE].concat();
    let compile = || Ok(Arc::new(OnCpu(compile_for_cpu(&source, &[])?.into())));
    Ok(KERNELS.get_or_init(compile).as_ref().map_err(ToString::to_string)?)
}

/// One PE's communicator and stream.
struct Member<'a> {
    rig: &'a Rig<'a>,
    communicator: Communicator<'a>,
    queue: Queue<'a>,
}

impl<'a> Member<'a> {
    fn new(rig: &'a Rig<'a>, team: &'a Team<'a>) -> Outcome<Self> {
        Self::with(rig, team, |_| {})
    }

    fn with(
        rig: &'a Rig<'a>,
        team: &'a Team<'a>,
        choose: impl FnOnce(&mut CommunicatorOptions),
    ) -> Outcome<Self> {
        let mut options = CommunicatorOptions::default();
        if !rig.form.is_gpu() {
            (options.workspace_bytes, options.blocks) = (SMALL_WORKSPACE, Some(3));
        }
        choose(&mut options);
        let communicator = if rig.form.is_gpu() {
            rig.job.communicator_with(team, &options)?
        } else {
            let kernels: Arc<dyn Kernels> = on_cpu()?.clone();
            rig.job.communicator_on(team, &options, Ok((kernels, rig.platform.clone())))?
        };
        Ok(Self { rig, communicator, queue: Queue::bare(rig)? })
    }

    fn on(&self) -> CommunicatorOnStream<'_> {
        // SAFETY: each case waits for its calls before it drops anything.
        unsafe { self.communicator.on_stream(self.queue.raw()) }
    }

    /// Waits for all PEs. No PE allocates or frees while another's kernels wait.
    fn meet(&self) -> Outcome {
        Ok(self.rig.job.context().barrier_all()?)
    }

    /// Queues `calls` once all PEs are ready, and waits for every PE's.
    fn run(&self, calls: impl FnOnce(CommunicatorOnStream<'_>) -> farput::Result<()>) -> Outcome {
        self.meet()?;
        calls(self.on())?;
        self.queue.synchronize()?;
        self.communicator.check()?;
        self.meet()
    }
}

/// Adds the cases. `on_device` is `base` with a device heap.
pub fn add(suite: &mut Suite, base: &Builder, on_device: &Builder) {
    let on_device = &on_device.clone().heap_size(256 << 20);
    let linked = |builder: &Builder, topology| builder.clone().topology(topology);
    let (unmapped, far) = (linked(base, Topology::HOST), network::between_all(base));
    let mixed = linked(on_device, Topology::runs(2, 4));
    let links = [
        ("mapped", on_device, 3),
        ("host memory", &unmapped, 3),
        ("network", &far, 3),
        ("mixed", &mixed, 6),
    ];
    let more = [("one PE", on_device, 1), ("two PEs", on_device, 2), ("six PEs", on_device, 6)];
    let mut case = |case: &str, link: &str, builder: &Builder, pes, body: crate::Case| {
        suite.on_threads(&format!("communicator {case} [{link}]"), builder, pes, body);
    };
    for (link, builder, pes) in links.into_iter().chain(more) {
        case("calls", link, builder, pes, cases::calls);
    }
    for (link, builder, pes) in links {
        case("graph", link, builder, pes, cases::graph);
        case("grid", link, builder, pes, grid::chain);
        case("grid in pairs", link, builder, pes, grid::pairs);
        case("one block at a time", link, builder, pes, cases::one_block_at_a_time);
        case("disagreement", link, builder, pes, faults::disagreement);
    }
    case("types", "mapped", base, 3, cases::types);
    case("types", "two PEs", base, 2, cases::types);
    for pes in [2, 4, 8] {
        case("sums", &format!("{pes} PEs"), base, pes, cases::sums);
    }
    case("untyped", "mapped", on_device, 2, untyped::reductions);
    case("escapes", "mapped", base, 3, cases::escapes);
    case("any set of PEs", "mixed", &linked(base, Topology::runs(2, 4)), 5, cases::any_set);
    case("misuse", "mapped", on_device, 2, faults::misuse);
    case("late member in the status", "host memory", &unmapped, 3, faults::late_in_status);
    case("dropping", "host memory", &linked(base, Topology::HOST), 2, faults::dropping);
    case("grid misuse", "mapped", base, 2, grid::misuse);
    suite.gpu_only(|suite| {
        suite.on_threads("communicator first launches", base, 6, cases::first_launches);
    });
    if suite.is_on_cpu() {
        suite.on_threads("communicator traffic", on_device, traffic::PES, traffic::between_pairs);
    }
    suite.with_builder("host reductions by a kernel", on_device, host::reductions);
    suite.with_builder("communicator member that gives up", links[0].1, faults::giving_up);
    for (link, builder, _) in &links[..3] {
        for absence in faults::ABSENCES {
            let name = format!("communicator {absence:?} member [{link}]");
            suite.with_builder(&name, builder, move |builder, form| {
                faults::absent(builder, form, absence)
            });
        }
    }
}
