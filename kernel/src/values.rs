//! What calls take and give.

use core::marker::PhantomData;

/// The address of an element of symmetric memory, as the host's `Device::address` gives it. Each
/// call checks it. A kernel takes one as a parameter of 8 bytes.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Symmetric<T> {
    pub(crate) address: u64,
    element: PhantomData<T>,
}

impl<T> Symmetric<T> {
    /// The element that is `index` further on.
    #[inline(always)]
    #[must_use]
    pub fn at(self, index: usize) -> Self {
        let skip = (index as u64).saturating_mul(size_of::<T>() as u64);
        Self { address: self.address.saturating_add(skip), ..self }
    }

    /// Where the kernel can load and store this PE's own copy.
    #[inline(always)]
    pub fn as_ptr(self) -> *mut T {
        core::ptr::with_exposed_provenance_mut(self.address as usize)
    }
}

/// A result whose error is an [`Error`].
pub type Result<T> = core::result::Result<T, Error>;

/// Why a call failed. One that a kernel ignores is not lost: the host's `Device::quiet` reports it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// A PE has died. The others can still be reached.
    PeerFailed,
    /// A PE has left the job.
    PeerFinished,
    /// The deadline passed.
    Timeout,
    /// This call or an earlier one broke a rule, and the context has stopped. The host's error says which.
    Stopped,
}

/// Turns a `farput::Status` into a result.
#[inline(always)]
pub(crate) fn check(status: u32) -> Result<()> {
    match status {
        0 => Ok(()),
        1 => Err(Error::PeerFailed),
        2 => Err(Error::PeerFinished),
        10 => Err(Error::Timeout),
        _ => Err(Error::Stopped),
    }
}

/// A comparison, read as `variable OP value`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compare {
    /// `==`
    Eq,
    /// `!=`
    Ne,
    /// `>`
    Gt,
    /// `>=`
    Ge,
    /// `<`
    Lt,
    /// `<=`
    Le,
}

/// What a signal does to its variable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SignalOp {
    /// Stores the value.
    Set,
    /// Adds the value.
    Add,
}

pub(crate) mod sealed {
    pub trait Scalar: bytemuck::Pod {
        const IS_SIGNED: bool;
        const IS_FLOAT: bool;
        fn into_word(self) -> u64;
        fn from_word(word: u64) -> Self;
    }
}

/// An integer or float of up to 8 bytes. One is always read and written whole.
pub trait Scalar: sealed::Scalar {}

/// An integer or float of 4 or 8 bytes, on which atomics work.
pub trait AtomicScalar: Scalar {}

/// An integer of 4 or 8 bytes, on which waits, bitwise atomics and compare-and-swap work too.
pub trait AtomicInteger: AtomicScalar {}

macro_rules! scalars {
    ($($type:ty as $bits:ty $(: $($more:ident),*)?;)*) => {$(
        impl Scalar for $type {}
        $($(impl $more for $type {})*)?

        impl sealed::Scalar for $type {
            const IS_SIGNED: bool = <$type>::MIN < 0 as $type;
            const IS_FLOAT: bool = 0.5 as $type > 0 as $type;

            #[inline(always)]
            fn into_word(self) -> u64 {
                <$bits>::from_ne_bytes(self.to_ne_bytes()) as u64
            }

            #[inline(always)]
            fn from_word(word: u64) -> Self {
                Self::from_ne_bytes((word as $bits).to_ne_bytes())
            }
        }
    )*};
}

scalars! {
    u8 as u8;
    i8 as u8;
    u16 as u16;
    i16 as u16;
    u32 as u32: AtomicScalar, AtomicInteger;
    i32 as u32: AtomicScalar, AtomicInteger;
    u64 as u64: AtomicScalar, AtomicInteger;
    i64 as u64: AtomicScalar, AtomicInteger;
    f32 as u32: AtomicScalar;
    f64 as u64: AtomicScalar;
}

#[test]
fn numbers_are_those_of_the_device_header() {
    extern crate std;
    use std::format;

    use crate::sys::AtomicOp::*;
    use Compare::*;

    let (_, layout) =
        farput_gpu::HEADERS.iter().find(|(path, _)| path.ends_with("layout.hpp")).unwrap();
    let has = |enumeration: &str, line: &str| {
        let (_, rest) = layout.split_once(&format!("enum class {enumeration} ")).unwrap();
        assert!(rest.split('}').next().unwrap().contains(&format!(" {line},")), "{line}");
    };
    for compare in [Eq, Ne, Gt, Ge, Lt, Le] {
        has("Compare", &format!("{compare:?} = {}", compare as u32));
    }
    for op in [SignalOp::Set, SignalOp::Add] {
        has("SignalOp", &format!("{op:?} = {}", op as u32));
    }
    for status in [1, 2, 9, 10] {
        has("Status", &format!("{:?} = {status}", check(status).unwrap_err()));
    }
    for op in [Fetch, Swap, CompareSwap, Add, And, Or, Xor, FloatAdd] {
        let line = format!("ATOMIC{op:?} = {}U;", op as u32).to_uppercase();
        assert!(layout.replace('_', "").contains(&line), "{line}");
    }
}
