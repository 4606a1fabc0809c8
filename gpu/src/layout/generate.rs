//! Generates `farput/detail/layout.hpp`, and tests that the file is up to date.

use std::fmt::{Debug, Write};

use farput_core::queue::layout::Shared;
use farput_core::queue::{QueueDesc, native, status};
use farput_core::{AtomicOp, SignalOp};

use crate::layout::{self, ContextState, Handle, Members, Report};
use crate::layout::{RingMemory, RingState, SegmentEntry, WaitRecord};
use crate::layout::{collective, stream};
use crate::mlx5::layout::{MLX5_CODES, Mlx5Queue, Mlx5Table};

/// The header's text so far, and the name and words of each structure in it.
#[derive(Default)]
struct Header {
    text: String,
    structures: Vec<(&'static str, usize)>,
}

impl Header {
    fn constants(&mut self, prefix: &str, constants: &[(&str, u64)]) {
        for (name, value) in constants {
            writeln!(self.text, "constexpr u64 {prefix}{name} = {value}U;").unwrap();
        }
    }

    /// An enumeration whose variants are numbered from 0.
    fn enumeration(&mut self, name: &str, variants: &[impl Debug]) {
        let names = variants.iter().map(|variant| format!("{variant:?}"));
        self.numbered(name, names.zip(0..));
    }

    fn numbered(&mut self, name: &str, variants: impl Iterator<Item = (String, u64)>) {
        writeln!(self.text, "\nenum class {name} : u32 {{").unwrap();
        variants.for_each(|(name, value)| writeln!(self.text, "    {name} = {value},").unwrap());
        self.text += "};\n";
    }

    /// Its fields are words, or structures that come before it, or arrays of either.
    fn structure<T: Shared>(&mut self, name: &'static str) {
        writeln!(self.text, "\nstruct {name} {{").unwrap();
        for field in T::FIELDS {
            let element = field.type_name.trim_start_matches('[').split(';').next().unwrap();
            let known = self.structures.iter().find(|(name, _)| *name == element);
            let (kind, words) = known.copied().unwrap_or(("u64", 1));
            let count = field.words / words;
            let extent = if count == 1 { String::new() } else { format!("[{count}]") };
            writeln!(self.text, "    {kind} {}{extent};", field.name).unwrap();
        }
        writeln!(self.text, "}};\nstatic_assert(sizeof({name}) == {});", size_of::<T>()).unwrap();
        for field in T::FIELDS {
            let (field, offset) = (field.name, field.offset);
            writeln!(self.text, "FARPUT_FIELD_AT({name}, {field}, {offset});").unwrap();
        }
        self.structures.push((name, size_of::<T>() / 8));
    }
}

/// `PeerFailed` for `PEER_FAILED`.
fn camel_case(constant: &str) -> String {
    constant.split('_').map(|word| word[..1].to_owned() + &word[1..].to_lowercase()).collect()
}

fn generate() -> String {
    let mut header = Header { text: include_str!("preamble.hpp").into(), ..Header::default() };
    let statuses = status::STATUS_CODES.iter().map(|&(name, code)| (camel_case(name), code));
    header.numbered("Status", statuses);
    let compares = layout::COMPARES.map(|compare| (format!("{compare:?}"), compare as u64));
    header.numbered("Compare", compares.into_iter());
    let ops = [SignalOp::Set, SignalOp::Add].map(|op| (format!("{op:?}"), op as u64));
    header.numbered("SignalOp", ops.into_iter());
    header.enumeration("Reduction", &layout::REDUCTIONS);

    header.text += "\nnamespace detail {\n\n";
    header.constants("", &[("LAYOUT_VERSION", layout::LAYOUT_VERSION)]);
    header.constants("", layout::HANDLE_CODES);
    header.constants("", native::NATIVE_CODES);
    header.constants("", MLX5_CODES);
    header.constants("STATUS_", status::STATUS_CODES);
    for &op in AtomicOp::ALL {
        let words = format!("{op:?}").replace("Compare", "Compare_").replace("Float", "Float_");
        header.constants("ATOMIC_", &[(&words.to_uppercase(), op as u64)]);
    }
    header.constants("", stream::STREAM_CODES);
    header.enumeration("ElementType", stream::ElementType::ALL);
    header.constants("", collective::COLLECTIVE_CODES);
    header.enumeration("Collective", collective::Collective::ALL);
    header.enumeration("Failure", collective::Failure::ALL);
    header.structure::<Handle>("Handle");
    header.structure::<SegmentEntry>("SegmentEntry");
    header.structure::<Members>("Members");
    header.structure::<WaitRecord>("WaitRecord");
    header.structure::<Report>("Report");
    header.structure::<ContextState>("ContextState");
    header.structure::<RingMemory>("RingMemory");
    header.structure::<RingState>("RingState");
    header.structure::<QueueDesc>("QueueDesc");
    header.structure::<status::Status>("RingStatus");
    header.structure::<Mlx5Table>("Mlx5Table");
    header.structure::<Mlx5Queue>("Mlx5Queue");
    header.structure::<stream::CopyArguments>("CopyArguments");
    header.structure::<stream::StridedArguments>("StridedArguments");
    header.structure::<stream::SignalArguments>("SignalArguments");
    header.structure::<stream::AtomicArguments>("AtomicArguments");
    header.structure::<stream::WaitArguments>("WaitArguments");
    header.structure::<stream::MeetingArguments>("MeetingArguments");
    header.structure::<stream::TeamArguments>("TeamArguments");
    header.structure::<collective::CommunicatorHandle>("CommunicatorHandle");
    header.structure::<collective::MemberRoute>("MemberRoute");
    header.structure::<collective::Mailbox>("Mailbox");
    header.structure::<collective::StripeFlags>("StripeFlags");
    header.structure::<collective::CommunicatorState>("CommunicatorState");
    header.structure::<collective::CommunicatorReport>("CommunicatorReport");
    header.structure::<collective::CollectiveCall>("CollectiveCall");
    header.structure::<collective::CollectiveArguments>("CollectiveArguments");
    header.structure::<collective::UnevenEnds>("UnevenEnds");
    header.structure::<collective::Fold>("Fold");
    header.text + "\n} // namespace detail\n} // namespace farput\n\n#undef FARPUT_FIELD_AT\n"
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
