//! The enumerations of `farput.h`.

use farput::untyped::{AtomicOp, DataType};
use farput::{Compare, HeapKind, Reduction, SignalOp};
use farput_ep::Format;

use super::error::{Lost, Status};
use super::export::{CEnum, c_types};

macro_rules! c_enums {
    ($($type:ident = $name:literal $(from $first:literal)? { $($c:ident: $rust:ident),* $(,)? })*) => {
        $(impl CEnum for $type {
            const NAME: &'static str = $name;
            $(const FIRST: std::ffi::c_int = $first;)?
            const VALUES: &'static [(&'static str, Self)] = &[$((stringify!($c), Self::$rust)),*];
        })*

        #[cfg(test)]
        pub(super) fn definitions() -> Vec<String> {
            vec![$({
                let numbered = ($type::FIRST..).zip($type::VALUES);
                let list: Vec<_> = numbered.map(|(n, (name, _))| format!("FARPUT_{name} = {n}")).collect();
                format!("typedef enum {0} {{ {1} }} {0};", $name, list.join(","))
            }),*]
        }
    };
}

c_enums! {
    Status = "farput_status" {
        OK: Ok, ERROR_INVALID: Invalid, ERROR_UNSUPPORTED: Unsupported, ERROR_LIMIT: Limit,
        ERROR_MISMATCH: Mismatch, ERROR_PEER_FAILED: PeerFailed, ERROR_PEER_FINISHED: PeerFinished,
        ERROR_TIMEOUT: Timeout, ERROR_STOPPED: Stopped, ERROR_START: Start, ERROR_SYSTEM: System,
        ERROR_INTERNAL: Internal,
    }
    Lost = "farput_loss" {
        LOST_CALL: Call, LOST_PEER: Peer, LOST_TEAM: Team, LOST_CONTEXT: Context, LOST_JOB: Job,
    }
    HeapKind = "farput_heap_kind" { HEAP_HOST: Host, HEAP_DEVICE: Device }
    SignalOp = "farput_signal_op" { SIGNAL_SET: Set, SIGNAL_ADD: Add }
    AtomicOp = "farput_atomic_op" {
        ATOMIC_FETCH: Fetch, ATOMIC_SET: Swap, ATOMIC_ADD: Add, ATOMIC_AND: And, ATOMIC_OR: Or,
        ATOMIC_XOR: Xor, ATOMIC_FLOAT_ADD: FloatAdd,
    }
    Compare = "farput_compare" { EQ: Eq, NE: Ne, GT: Gt, GE: Ge, LT: Lt, LE: Le }
    DataType = "farput_type" {
        INT8: I8, INT16: I16, INT32: I32, INT64: I64, UINT8: U8, UINT16: U16, UINT32: U32,
        UINT64: U64, FLOAT: F32, DOUBLE: F64, HALF: F16, BFLOAT16: Bf16,
    }
    Format = "farput_ep_format" {
        EP_BFLOAT16: Bf16, EP_FP8: Fp8, EP_FP8_POWER_OF_TWO: Fp8PowerOfTwo, EP_FP8_UE8M0: Fp8Ue8m0,
    }
    Reduction = "farput_reduction" from 64 {
        SUM: Sum, PRODUCT: Product, MIN: Min, MAX: Max, AND: And, OR: Or, XOR: Xor,
    }
}

c_types!(Lost = "farput_loss");

#[test]
fn the_enumerations_that_c_reads_have_the_headers_numbers() {
    assert!(Status::VALUES.iter().enumerate().all(|(nth, &(_, status))| status as usize == nth));
    assert!(Lost::VALUES.iter().enumerate().all(|(nth, &(_, lost))| lost as usize == nth));
}
