//! The device header's text.

macro_rules! headers {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("../include/", $name)))),*]
    };
}

/// Each file of the device header: its path below the include folder, and its text. Kernels include
/// `farput/device.hpp`. Give these to a run-time compiler, or write them out from a build script.
pub const HEADERS: &[(&str, &str)] = headers![
    "farput/context.hpp",
    "farput/device.hpp",
    "farput/group.hpp",
    "farput/launch.hpp",
    "farput/mlx5.hpp",
    "farput/reverse_offload.hpp",
    "farput/status.hpp",
    "farput/stream.hpp",
    "farput/team.hpp",
    "farput/values.hpp",
    "farput/detail/block.hpp",
    "farput/detail/any_atomic.hpp",
    "farput/detail/await.hpp",
    "farput/detail/cell.hpp",
    "farput/detail/copy.hpp",
    "farput/detail/layout.hpp",
    "farput/detail/mlx5_entry.hpp",
    "farput/detail/mlx5_path.hpp",
    "farput/detail/mlx5_platform.hpp",
    "farput/detail/mlx5_queue.hpp",
    "farput/detail/mlx5_requests.hpp",
    "farput/detail/order.hpp",
    "farput/detail/platform.hpp",
    "farput/detail/platform_cpu.hpp",
    "farput/detail/platform_cuda.hpp",
    "farput/detail/platform_hip.hpp",
    "farput/detail/reduce.hpp",
    "farput/detail/ring.hpp",
    "farput/detail/scalar.hpp",
    "farput/detail/shortcut.hpp",
    "farput/detail/stream_calls.hpp",
    "farput/detail/stream_launch.hpp",
    "farput/detail/strided.hpp",
    "farput/detail/sync.hpp",
    "farput/detail/target.hpp",
    "farput/detail/transfer.hpp",
    "farput/detail/waits.hpp",
    "farput/detail/watch.hpp",
    "farput/detail/wire_native.hpp",
    "farput/detail/wire_reverse_offload.hpp",
];

#[cfg(test)]
mod tests {
    use std::fmt::Write;

    use farput_core::AtomicOp;
    use farput_core::queue::layout::Shared;
    use farput_core::queue::{QueueDesc, native, status};

    use crate::layout::{self, ContextState, Handle, Members, Report, RingState, WaitRecord};
    use crate::mlx5::layout::{MLX5_CODES, Mlx5Queue, Mlx5Table};

    fn structure<T: Shared>(name: &str) -> String {
        let mut text = format!("\nstruct {name} {{\n");
        for field in T::FIELDS {
            let extent =
                if field.words == 1 { String::new() } else { format!("[{}]", field.words) };
            writeln!(text, "    u64 {}{extent};", field.name).unwrap();
        }
        writeln!(text, "}};\nstatic_assert(sizeof({name}) == {});", size_of::<T>()).unwrap();
        for field in T::FIELDS {
            writeln!(text, "FARPUT_FIELD_AT({name}, {}, {});", field.name, field.offset).unwrap();
        }
        text
    }

    fn generate() -> String {
        let mut text = String::from(include_str!("layout_preamble.hpp"));
        let mut constant =
            |name: &str, value: u64| writeln!(text, "constexpr u64 {name} = {value}U;").unwrap();
        constant("LAYOUT_VERSION", layout::LAYOUT_VERSION);
        layout::HANDLE_CODES
            .iter()
            .chain(native::NATIVE_CODES)
            .chain(MLX5_CODES)
            .for_each(|&(name, value)| constant(name, value));
        status::STATUS_CODES
            .iter()
            .for_each(|&(name, value)| constant(&format!("STATUS_{name}"), value));
        for &op in AtomicOp::ALL {
            let words = format!("{op:?}").replace("Compare", "Compare_").replace("Float", "Float_");
            constant(&format!("ATOMIC_{}", words.to_uppercase()), op as u64);
        }
        text += &structure::<Handle>("Handle");
        text += &structure::<Members>("Members");
        text += &structure::<WaitRecord>("WaitRecord");
        text += &structure::<Report>("Report");
        text += &structure::<ContextState>("ContextState");
        text += &structure::<RingState>("RingState");
        text += &structure::<QueueDesc>("QueueDesc");
        text += &structure::<status::Status>("RingStatus");
        text += &structure::<Mlx5Table>("Mlx5Table");
        text += &structure::<Mlx5Queue>("Mlx5Queue");
        text + "\n} // namespace detail\n} // namespace farput\n\n#undef FARPUT_FIELD_AT\n"
    }

    #[test]
    fn the_headers_layouts_are_those_of_rust() {
        let (path, text) =
            (concat!(env!("CARGO_MANIFEST_DIR"), "/include/farput/detail/layout.hpp"), generate());
        if std::env::var_os("REGENERATE").is_some() {
            std::fs::write(path, &text).unwrap();
        }
        let advice = "raise LAYOUT_VERSION, and run `REGENERATE=1 cargo test -p farput-gpu`";
        assert!(std::fs::read_to_string(path).unwrap() == text, "layout.hpp is stale: {advice}");
    }
}
