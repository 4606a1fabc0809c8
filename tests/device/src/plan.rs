//! Which cases run in which configurations.

use std::sync::Arc;

use farput::gpu::{Cpu, Platform};
use farput::{Builder, HeapKind, Job, RingFormat};
use farput_test_support::mixed;

use crate::faults::{self, Obstruction};
use crate::form::Form;
use crate::suite::{Suite, together};
use crate::{Case, cases, communicator, flushed, memory, network, offload, streams, teams};

/// Adds the cases whose PEs are threads of this process.
pub fn on_threads(suite: &mut Suite, base: &Builder) {
    let is_native = suite.format == RingFormat::Native;
    let network = network::between_all(base);
    let mut on_device = base.clone().heap(HeapKind::Device);
    if suite.is_on_cpu() {
        on_device = on_device.platform(Arc::new(Cpu));
    }
    let platform: Arc<dyn Platform> = match suite.form() {
        Some(Form::Gpu(cuda, _)) => cuda.clone(),
        _ => Arc::new(Cpu),
    };
    let cluster = mixed::cluster(base, &platform);
    let configurations = [
        ("default", base.clone(), 2),
        ("one PE", base.clone(), 1),
        ("proxy only, small ring", base.clone().direct(false).ring_size(4096), 3),
        ("three rings", base.clone().proxy_threads(3), 2),
        ("network", network.clone(), 2),
        ("network, two rings", network.clone().proxy_threads(2), 2),
        ("device heap", on_device.clone(), 2),
        ("device heap, three PEs", on_device.clone().proxy_threads(2), 3),
        ("device heap, network, mapped in pairs", cluster.clone(), 3),
        ("device heap, network, all mapped", cluster.clone().proxy_threads(2), 2),
        ("device heap, network, none mapped", cluster.shared_memory(false), 2),
    ];
    streams::add(suite, &configurations);
    // A communicator uses no ring, so one format is enough.
    if is_native {
        communicator::add(suite, base, &on_device);
    }
    for (configuration, builder, pes) in &configurations {
        let is_device = configuration.starts_with("device heap");
        let heap = if is_device { HeapKind::Device } else { HeapKind::Host };
        for (name, case) in suite.common_cases(heap) {
            suite.on_threads(&format!("{name} [{configuration}]"), builder, *pes, case);
        }
    }
    flushed::add(suite, base);
    memory::add(suite, base, &platform);
    // A barrier of ten PEs needs a second round of messages.
    suite.on_threads("barriers of ten", base, 10, teams::barriers);
    suite.on_threads("barriers of ten [device heap]", &on_device, 10, teams::barriers);
    suite.on_threads("rounding", base, 1, teams::rounding);
    for (name, builder) in [("default", base), ("network", &network), ("device heap", &on_device)] {
        suite.on_threads(&format!("team misuse [{name}]"), builder, 2, teams::misuse);
        suite.on_threads(&format!("lone mistake [{name}]"), builder, 10, teams::lone_mistake);
        if is_native {
            suite.with_builder(
                &format!("finished member [{name}]"),
                builder,
                teams::finished_member,
            );
        }
        suite.with_builder(&format!("dead member [{name}]"), builder, teams::dead_member);
    }
    suite.on_threads("allocators", base, 1, cases::allocators);
    suite.on_threads("misuse", base, 1, faults::misuse);
    suite.on_threads("misuse [device heap]", &on_device, 2, faults::misuse);
    suite.on_threads("misuse [network]", &network, 2, faults::misuse);
    suite.with_builder("dead peer", base, faults::dead_peer);
    suite.with_builder("dead peer [network]", &network, faults::dead_peer);
    suite.with_builder("dead peer, direct", base, faults::dead_mapped_peer);
    suite.with_builder("dead peer, direct [device heap]", &on_device, faults::dead_mapped_peer);
    suite.gpu_only(|suite| {
        for obstruction in [Obstruction::FirstLaunch, Obstruction::FullQueue, Obstruction::Free] {
            let name = format!("obstructed by {obstruction:?}");
            suite.on_threads(&name, &base.clone().direct(false), 1, move |rig| {
                faults::obstructed(rig, obstruction)
            });
        }
        // There are far more warps than the ring holds, and their lanes diverge as they wait for room.
        suite.on_threads("crowded ring", &base.clone().ring_size(4096), 2, |rig| {
            cases::stress(rig, 1 << 19, 4)
        });
        if is_native {
            let large = base.clone().heap_size(136 << 20).proxy_threads(6).direct(false);
            suite
                .on_threads("a billion commands", &large, 2, |rig| cases::stress(rig, 1 << 24, 32));
        }
    });
    if !is_native {
        suite.on_threads("bad collectives", base, 1, offload::bad_collectives);
        let native = base.clone().ring_format(RingFormat::Native);
        suite.on_threads("wrong format", &native, 1, |rig| {
            faults::mismatched_handle(rig, "FARPUT_RING_FORMAT")
        });
    }
}

/// Adds the case for kernels that were built with `-DFARPUT_DIRECT_ONLY`.
pub fn direct_only(suite: &mut Suite, base: &Builder) {
    suite.on_threads("direct-only on a host heap", base, 1, |rig| {
        faults::mismatched_handle(rig, "FARPUT_HEAP=device")
    });
}

/// Adds the cases that run in a job which a launcher has started.
pub fn launched(suite: &mut Suite, job: &Arc<Job>) {
    let on_host = job.context().world().heap().region.host.is_some();
    let common = suite.common_cases(if on_host { HeapKind::Host } else { HeapKind::Device });
    let on_streams = if suite.format == RingFormat::Native { streams::CASES } else { &[] };
    for (name, case) in [&common, on_streams, &[("misuse", faults::misuse as Case)]].concat() {
        let (job, pe) = (job.clone(), job.context().pe());
        suite.add(name, move |form| {
            together(&job, form, case).map_err(|error| format!("PE {pe}: {error}").into())
        });
    }
}
