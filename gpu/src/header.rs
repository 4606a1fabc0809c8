//! The device header's text.

macro_rules! headers {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("../include/", $name)))),*]
    };
}

/// Each file of the device header: its path below the include folder, and its text. Kernels include
/// `farput/device.hpp`. Give these to a run-time compiler, or write them out from a build script.
pub const HEADERS: &[(&str, &str)] = headers![
    "farput/c_linkage.hpp",
    "farput/communicator.hpp",
    "farput/context.hpp",
    "farput/device.hpp",
    "farput/group.hpp",
    "farput/launch.hpp",
    "farput/mlx5.hpp",
    "farput/paths.hpp",
    "farput/primitives.hpp",
    "farput/reverse_offload.hpp",
    "farput/status.hpp",
    "farput/stream.hpp",
    "farput/team.hpp",
    "farput/values.hpp",
    "farput/detail/block.hpp",
    "farput/detail/any_atomic.hpp",
    "farput/detail/await.hpp",
    "farput/detail/cell.hpp",
    "farput/detail/collective/access.hpp",
    "farput/detail/collective/direct.hpp",
    "farput/detail/collective/stripe.hpp",
    "farput/detail/collective/move.hpp",
    "farput/detail/collective/packets.hpp",
    "farput/detail/collective/pipeline.hpp",
    "farput/detail/collective/plan.hpp",
    "farput/detail/collective/run.hpp",
    "farput/detail/collective/sum.hpp",
    "farput/detail/collective/total.hpp",
    "farput/detail/collective/watch.hpp",
    "farput/detail/copy.hpp",
    "farput/detail/layout.hpp",
    "farput/detail/mlx5_entry.hpp",
    "farput/detail/mlx5_path.hpp",
    "farput/detail/mlx5_platform.hpp",
    "farput/detail/mlx5_queue.hpp",
    "farput/detail/mlx5_requests.hpp",
    "farput/detail/producer.hpp",
    "farput/detail/order.hpp",
    "farput/detail/platform.hpp",
    "farput/detail/platform_cpu.hpp",
    "farput/detail/platform_cuda.hpp",
    "farput/detail/platform_hip.hpp",
    "farput/detail/reduce.hpp",
    "farput/detail/ring.hpp",
    "farput/detail/scalar.hpp",
    "farput/detail/direct.hpp",
    "farput/detail/stream_calls.hpp",
    "farput/detail/stream_launch.hpp",
    "farput/detail/stream_team.hpp",
    "farput/detail/strided.hpp",
    "farput/detail/sync.hpp",
    "farput/detail/segments.hpp",
    "farput/detail/team_call.hpp",
    "farput/detail/transfer.hpp",
    "farput/detail/waits.hpp",
    "farput/detail/watch.hpp",
    "farput/detail/wire_native.hpp",
    "farput/detail/wire_reverse_offload.hpp",
];

/// The names by which source, or another header, may include the header at `path`.
#[cfg(any(feature = "cuda", feature = "hip"))]
pub(crate) fn header_names(path: &str) -> Vec<String> {
    let below = path.trim_start_matches("farput/");
    let mut names = vec![path.into(), below.into(), format!("../{below}")];
    names.extend(below.split_once('/').map(|(_, sibling)| sibling.into()));
    names
}
