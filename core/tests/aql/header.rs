//! Every size, offset and code, against `hsa.h`.

use std::io::Write;
use std::mem::offset_of;
use std::process::{Command, Stdio};

use farput_core::queue::aql::{
    AgentDispatch, Barrier, Header, HsaQueue, KernelDispatch, PacketType, Scope,
};

fn size_of_field<S, F>(_: fn(&S) -> &F) -> usize {
    size_of::<F>()
}

/// C expressions about a structure, each with the value that Rust gives it.
macro_rules! layout {
    ($ours:ty, $theirs:literal: $($field:ident)*) => {{
        let mut facts = vec![(format!("sizeof({})", $theirs), size_of::<$ours>())];
        $(
            let name = stringify!($field);
            let name = if ["function", "kind"].contains(&name) { "type" } else { name };
            facts.push((format!("offsetof({}, {name})", $theirs), offset_of!($ours, $field)));
            let size = size_of_field(|ours: &$ours| &ours.$field);
            facts.push((format!("sizeof((({}*)0)->{name})", $theirs), size));
        )*
        facts
    }};
}

fn facts() -> Vec<(String, usize)> {
    let header = |kind, acquire, release| usize::from(Header::new(kind, acquire, release).0);
    let mut facts = [
        layout!(AgentDispatch, "hsa_agent_dispatch_packet_t":
            header function reserved0 return_address arg reserved2 completion_signal),
        layout!(Barrier, "hsa_barrier_and_packet_t":
            header reserved0 reserved1 dep_signal reserved2 completion_signal),
        layout!(Barrier, "hsa_barrier_or_packet_t":
            header reserved0 reserved1 dep_signal reserved2 completion_signal),
        layout!(KernelDispatch, "hsa_kernel_dispatch_packet_t":
            header setup workgroup_size_x workgroup_size_y workgroup_size_z reserved0
            grid_size_x grid_size_y grid_size_z private_segment_size group_segment_size
            kernel_object kernarg_address reserved2 completion_signal),
        layout!(HsaQueue, "hsa_queue_t": kind features base_address doorbell_signal size reserved1 id),
    ]
    .concat();
    for (name, kind) in [
        ("VENDOR_SPECIFIC", PacketType::VendorSpecific),
        ("INVALID", PacketType::Invalid),
        ("KERNEL_DISPATCH", PacketType::KernelDispatch),
        ("BARRIER_AND", PacketType::BarrierAnd),
        ("AGENT_DISPATCH", PacketType::AgentDispatch),
        ("BARRIER_OR", PacketType::BarrierOr),
    ] {
        let theirs = format!("HSA_PACKET_TYPE_{name} << HSA_PACKET_HEADER_TYPE");
        facts.push((theirs, header(kind, Scope::None, Scope::None)));
    }
    for (name, scope) in [("NONE", Scope::None), ("AGENT", Scope::Agent), ("SYSTEM", Scope::System)]
    {
        let theirs =
            |side| format!("HSA_FENCE_SCOPE_{name} << HSA_PACKET_HEADER_{side}_FENCE_SCOPE");
        facts.push((theirs("SCACQUIRE"), header(PacketType::VendorSpecific, scope, Scope::None)));
        facts.push((theirs("SCRELEASE"), header(PacketType::VendorSpecific, Scope::None, scope)));
    }
    facts.push(("1 << HSA_PACKET_HEADER_BARRIER".into(), Header(0).with_barrier().0.into()));
    facts.push(("HSA_QUEUE_TYPE_SINGLE".into(), HsaQueue::SINGLE_PRODUCER as usize));
    facts
}

/// The types of the functions in a `Runtime`.
const PREAMBLE: &str = "#include <stddef.h>
#include <hsa/hsa.h>
uint64_t (*a)(const hsa_queue_t*) = hsa_queue_load_read_index_scacquire;
uint64_t (*b)(const hsa_queue_t*) = hsa_queue_load_write_index_relaxed;
uint64_t (*c)(const hsa_queue_t*, uint64_t, uint64_t) = hsa_queue_cas_write_index_relaxed;
void (*d)(hsa_signal_t, int64_t) = hsa_signal_store_screlease;
";

fn compiles(facts: &[(String, usize)], errors: Stdio) -> bool {
    let mut compiler = Command::new("cc");
    compiler.args(["-fsyntax-only", "-Werror", "-xc", "-"]).stdin(Stdio::piped()).stderr(errors);
    let mut compiler = compiler.spawn().unwrap();
    let mut source = compiler.stdin.take().unwrap();
    source.write_all(PREAMBLE.as_bytes()).unwrap();
    for (theirs, ours) in facts {
        writeln!(source, "_Static_assert(({theirs}) == {ours}, \"{theirs}\");").unwrap();
    }
    drop(source);
    compiler.wait().unwrap().success()
}

#[test]
#[ignore = "it needs hsa.h, from Debian's libhsa-runtime-dev"]
fn layouts_and_codes_are_those_of_hsa_h() {
    assert!(compiles(&facts(), Stdio::inherit()));
    assert!(!compiles(&[("sizeof(hsa_queue_t)".into(), 41)], Stdio::null()));
}
