//! The paths by which this job's kernels reach their peers.

use farput::{Backend, Device, Job};

const PATHS: [&str; 4] = [
    "loads and stores",
    "loads and stores for bulk data, and else by proxy",
    "posting to the NIC",
    "proxy",
];

fn has_host_heap(job: &Job) -> bool {
    job.context().world().heap().region.host.is_some()
}

/// How many of this PE's peers its kernels reach by each path.
pub fn count(job: &Job, device: &Device<'_>) -> [u64; PATHS.len()] {
    let (world, mut counts) = (job.context().world(), [0; PATHS.len()]);
    for pe in (0..world.size()).filter(|&pe| pe != world.pe()) {
        let posts = device.mlx5().is_some() && world.mapped_heap(pe).is_none();
        let path = match (device.maps(pe), has_host_heap(job)) {
            (true, false) => 0,
            (true, true) => 1,
            _ if posts => 2,
            _ => 3,
        };
        counts[path] += 1;
    }
    counts
}

/// One line for the `counts` of all PEs.
pub fn describe(
    job: &Job,
    on_cpu: bool,
    counts: &[[u64; PATHS.len()]],
    refuses_atomics: bool,
) -> String {
    let place = if on_cpu { "CPU threads" } else { "GPUs" };
    let heap = if has_host_heap(job) { "host" } else { "device" };
    let mut line = format!("{place}, {heap} heap, {} rings", job.ring_format());
    let all = counts.len() * (counts.len() - 1);
    for (nth, path) in PATHS.iter().enumerate() {
        let pairs: u64 = counts.iter().map(|counts| counts[nth]).sum();
        line.extend((pairs > 0).then(|| format!("; {pairs} of {all} peers by {path}")));
    }
    let atomics = match (job.backend(), has_host_heap(job)) {
        _ if refuses_atomics => "refused",
        (Some(Backend::Ipc), false) => "by the GPUs",
        (_, true) if !job.context().world().is_networked() => "by the CPUs",
        _ => "by the network",
    };
    format!("{line}; atomics {atomics}")
}
