//! Access to memory that a peer or a GPU may be changing at the same moment.
//!
//! A program with a missing wait races with its peers. That must give it wrong numbers and nothing
//! worse, so all such memory is reached through these functions and [`Atomic`](crate::Atomic).

#[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
mod vectors;

use core::mem::MaybeUninit;
use core::ptr::NonNull;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use bytemuck::Pod;

unsafe extern "C" {
    fn memmove(destination: *mut u8, source: *const u8, len: usize) -> *mut u8;
}

/// Writes the low `len` bytes of `value` at once, after this thread's earlier writes.
///
/// # Safety
///
/// `len` is 1, 2, 4 or 8, and `target` is aligned to it and valid for writes.
#[inline(always)]
pub(crate) unsafe fn store(target: NonNull<u8>, value: u64, len: usize) {
    let target = target.as_ptr();
    // SAFETY: the caller vouches for the address, and each arm matches the length.
    unsafe {
        match len {
            8 => AtomicU64::from_ptr(target.cast()).store(value, Release),
            4 => AtomicU32::from_ptr(target.cast()).store(value as u32, Release),
            2 => AtomicU16::from_ptr(target.cast()).store(value as u16, Release),
            _ => AtomicU8::from_ptr(target).store(value as u8, Release),
        }
    }
}

/// Reads `len` bytes at once, before this thread's later reads, and zero-extends them.
///
/// # Safety
///
/// `len` is 1, 2, 4 or 8, and `source` is aligned to it and valid for reads and writes.
#[inline(always)]
pub(crate) unsafe fn load(source: NonNull<u8>, len: usize) -> u64 {
    let source = source.as_ptr();
    // SAFETY: the caller vouches for the address, and each arm matches the length.
    unsafe {
        match len {
            8 => AtomicU64::from_ptr(source.cast()).load(Acquire),
            4 => AtomicU32::from_ptr(source.cast()).load(Acquire).into(),
            2 => AtomicU16::from_ptr(source.cast()).load(Acquire).into(),
            _ => AtomicU8::from_ptr(source).load(Acquire).into(),
        }
    }
}

/// A [`copy`] out of shared memory, before this thread's later accesses. An aligned scalar is read
/// whole.
///
/// # Safety
///
/// As for [`copy`], and `source` is valid for writes too.
#[inline(always)]
pub(crate) unsafe fn fetch(source: NonNull<u8>, destination: NonNull<u8>, len: usize) {
    // SAFETY: the caller vouches for both ranges, and `load` gets an aligned scalar.
    unsafe {
        if matches!(len, 2 | 4 | 8) && source.addr().get() & (len - 1) == 0 {
            let bytes = load(source, len).to_ne_bytes();
            let skipped = if cfg!(target_endian = "big") { 8 - len } else { 0 };
            return copy(NonNull::from(&bytes[skipped..]).cast(), destination, len);
        }
        copy(source, destination, len);
    }
    // Orders these reads before this thread's later accesses, for the peer that owns the source.
    core::sync::atomic::fence(Acquire);
}

/// Copies `len` bytes as if each were a relaxed atomic. The ranges may overlap.
///
/// Rust has no atomic `memmove`, and a plain one that races is undefined behaviour. Calling it from
/// assembly keeps its speed and hides it from the optimiser: what the machine then does is what some
/// order of relaxed byte accesses would do.
///
/// # Safety
///
/// `source` is valid for reads and `destination` for writes of `len` bytes.
#[inline(always)]
pub(crate) unsafe fn copy(source: NonNull<u8>, destination: NonNull<u8>, len: usize) {
    let (source, destination) = (source.as_ptr(), destination.as_ptr());
    #[cfg(target_arch = "x86_64")]
    if len == 8 {
        // SAFETY: both are valid for 8 bytes, and these moves need no alignment.
        return unsafe {
            core::arch::asm!("mov {0}, [{1}]", "mov [{2}], {0}", out(reg) _, in(reg) source,
                in(reg) destination, options(nostack, preserves_flags));
        };
    }
    #[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
    if vectors::SHORTEST.contains(&len) {
        // SAFETY: the caller's promise is passed on.
        return unsafe { vectors::copy_shortest(destination, source, len) };
    }
    let routine: unsafe extern "C" fn(*mut u8, *const u8, usize) -> *mut u8 = memmove;
    #[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
    let routine = if len > vectors::LONGEST_SHORT_COPY { vectors::copy } else { routine };
    // SAFETY: a C call with valid ranges; `clobber_abi` covers what it may change.
    unsafe {
        cfg_if::cfg_if! {
            if #[cfg(all(target_arch = "x86_64", not(windows)))] {
                core::arch::asm!("call {}", in(reg) routine, in("rdi") destination, in("rsi") source,
                    in("rdx") len, clobber_abi("C"));
            } else if #[cfg(target_arch = "aarch64")] {
                core::arch::asm!("blr {}", in(reg) routine, in("x0") destination, in("x1") source,
                    in("x2") len, clobber_abi("C"));
            } else {
                // The volatile read hides which routine this is.
                (&raw const routine).read_volatile()(destination, source, len);
            }
        }
    }
}

/// [Copies](copy) `count` blocks of `len` bytes. Each side is the first block's address, and the
/// distance in bytes from one block to the next.
///
/// # Safety
///
/// Each block is valid as for [`copy`].
#[inline]
pub(crate) unsafe fn copy_strided(
    (source, source_step): (NonNull<u8>, usize),
    (destination, destination_step): (NonNull<u8>, usize),
    len: usize,
    count: usize,
) {
    /// Takes four blocks in a turn, since the compiler does not unroll a loop of atomics.
    macro_rules! each {
        (|$from:ident, $to:ident| $copy:expr) => {{
            let (mut from, mut to) = (source.as_ptr(), destination.as_ptr());
            let mut next = || {
                let ($from, $to) = (NonNull::new_unchecked(from), NonNull::new_unchecked(to));
                $copy;
                (from, to) = (from.wrapping_add(source_step), to.wrapping_add(destination_step));
            };
            (0..count / 4).for_each(|_| _ = [next(), next(), next(), next()]);
            (0..count % 4).for_each(|_| next());
        }};
    }
    let places = source.addr().get() | destination.addr().get() | source_step | destination_step;
    let is_aligned = places & (len.min(8).wrapping_sub(1)) == 0;
    // SAFETY: the caller vouches for the blocks, and scalars are aligned.
    unsafe {
        match len {
            1 => each!(|from, to| copy_scalar::<1>(from, to)),
            2 if is_aligned => each!(|from, to| copy_scalar::<2>(from, to)),
            4 if is_aligned => each!(|from, to| copy_scalar::<4>(from, to)),
            8 if is_aligned => each!(|from, to| copy_scalar::<8>(from, to)),
            16 if is_aligned => each!(|from, to| {
                copy_scalar::<8>(from, to);
                copy_scalar::<8>(from.add(8), to.add(8))
            }),
            _ => each!(|from, to| copy(from, to, len)),
        }
    }
}

/// # Safety
///
/// As for [`copy`], and both sides are aligned to `LEN`, which is 1, 2, 4 or 8. A relaxed load of
/// that size is sound on read-only memory too.
#[inline(always)]
unsafe fn copy_scalar<const LEN: usize>(source: NonNull<u8>, destination: NonNull<u8>) {
    macro_rules! as_atomic {
        ($atomic:ty) => {{
            let value = source.cast::<$atomic>().as_ref().load(Relaxed);
            destination.cast::<$atomic>().as_ref().store(value, Relaxed)
        }};
    }
    // SAFETY: the caller vouches for both sides, and each arm matches the length.
    unsafe {
        match LEN {
            8 => as_atomic!(AtomicU64),
            4 => as_atomic!(AtomicU32),
            2 => as_atomic!(AtomicU16),
            _ => as_atomic!(AtomicU8),
        }
    }
}

cfg_if::cfg_if! {
    if #[cfg(all(target_arch = "x86_64", target_feature = "sse2"))] {
        use core::arch::x86_64::__m128i as Vector;
        macro_rules! move_vector {
            (load $value:ident, $from:expr, $skip:literal) => {
                core::arch::asm!("movups {}, [{} + {}]", lateout(xmm_reg) $value, in(reg) $from,
                    const $skip, options(nostack, preserves_flags, readonly))
            };
            (store $value:ident, $to:expr, $skip:literal) => {
                core::arch::asm!("movups [{} + {}], {}", in(reg) $to, const $skip,
                    in(xmm_reg) $value, options(nostack, preserves_flags))
            };
        }
    } else if #[cfg(all(target_arch = "aarch64", target_feature = "neon", target_endian = "little"))] {
        use core::arch::aarch64::uint8x16_t as Vector;
        macro_rules! move_vector {
            (load $value:ident, $from:expr, $skip:literal) => {
                core::arch::asm!("ldr {:q}, [{}, #{}]", lateout(vreg) $value, in(reg) $from,
                    const $skip, options(nostack, preserves_flags, readonly))
            };
            (store $value:ident, $to:expr, $skip:literal) => {
                core::arch::asm!("str {:q}, [{}, #{}]", in(vreg) $value, in(reg) $to,
                    const $skip, options(nostack, preserves_flags))
            };
        }
    } else {
        type Vector = u128;
        macro_rules! move_vector {
            (load $value:ident, $from:expr, $skip:literal) => {
                $value = read_by_copy(NonNull::new_unchecked($from).add($skip))
            };
            (store $value:ident, $to:expr, $skip:literal) => {
                copy(NonNull::from(&$value).cast(), NonNull::new_unchecked($to).add($skip), 16)
            };
        }
    }
}

/// The size of a value that [`read`] and [`write()`] move through vector registers.
pub(crate) const LINE: usize = 4 * size_of::<Vector>();

/// Reads a value as if each of its bytes were a relaxed atomic. It needs no alignment.
///
/// # Safety
///
/// `source` is valid for reads and writes of a `T`.
#[inline(always)]
pub(crate) unsafe fn read<T: Pod>(source: NonNull<u8>) -> T {
    // SAFETY: the caller vouches for the bytes, each arm reads as many as a `T` has, and any bytes
    // are a `T`.
    unsafe {
        match size_of::<T>() {
            LINE => {
                let (from, a, b, c, d): (_, Vector, Vector, Vector, Vector);
                from = source.as_ptr();
                move_vector!(load a, from, 0);
                move_vector!(load b, from, 16);
                move_vector!(load c, from, 32);
                move_vector!(load d, from, 48);
                core::mem::transmute_copy(&[a, b, c, d])
            }
            len if is_word(source, len) => core::mem::transmute_copy(&load(source, len)),
            _ => read_by_copy(source),
        }
    }
}

/// # Safety
///
/// As for [`read`].
#[inline(always)]
unsafe fn read_by_copy<T: Pod>(source: NonNull<u8>) -> T {
    let mut value = MaybeUninit::<T>::uninit();
    // SAFETY: the caller vouches for the source, and the copy fills the value.
    unsafe {
        copy(source, NonNull::from(&mut value).cast(), size_of::<T>());
        value.assume_init()
    }
}

/// Writes a value as if each of its bytes were a relaxed atomic. It needs no alignment.
///
/// # Safety
///
/// `target` is valid for writes of a `T`.
#[inline(always)]
pub(crate) unsafe fn write<T: Pod>(target: NonNull<u8>, value: T) {
    // SAFETY: the caller vouches for the bytes, and each arm writes as many as a `T` has.
    unsafe {
        match size_of::<T>() {
            LINE => {
                let (to, [a, b, c, d]): (_, [Vector; 4]) =
                    (target.as_ptr(), core::mem::transmute_copy(&value));
                move_vector!(store a, to, 0);
                move_vector!(store b, to, 16);
                move_vector!(store c, to, 32);
                move_vector!(store d, to, 48);
            }
            len if is_word(target, len) => {
                let mut word = [0; 8];
                word[..len].copy_from_slice(bytemuck::bytes_of(&value));
                store(target, u64::from_le_bytes(word), len);
            }
            len => copy(NonNull::from(&value).cast(), target, len),
        }
    }
}

/// Whether `len` bytes at `place` are an aligned word, and the first bytes of a `u64` that holds it.
#[inline(always)]
fn is_word(place: NonNull<u8>, len: usize) -> bool {
    cfg!(target_endian = "little")
        && matches!(len, 1 | 2 | 4 | 8)
        && place.addr().get().is_multiple_of(len)
}

/// A [`copy`] whose stores pass the cache by, where the CPU can do that. It saves reading the
/// destination first, so one core moves half as much again of data that no CPU is about to use.
///
/// # Safety
///
/// As for [`copy`], and the ranges are disjoint.
pub(crate) unsafe fn copy_past_cache(source: NonNull<u8>, destination: NonNull<u8>, len: usize) {
    let can = cfg!(all(target_arch = "x86_64", target_feature = "sse2"));
    let head = if can { (destination.addr().get().wrapping_neg() % 64).min(len) } else { len };
    let tail = head + (len - head) / 64 * 64;
    // SAFETY: the three parts lie within both ranges, and the middle one is whole, aligned lines of
    // the destination. The `sfence` orders its stores before this thread's later ones, for the peer.
    unsafe {
        copy(source, destination, head);
        #[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
        if head < tail {
            core::arch::asm!(
                "2:",
                "movups {a}, [{from} + {at}]",
                "movups {b}, [{from} + {at} + 16]",
                "movups {c}, [{from} + {at} + 32]",
                "movups {d}, [{from} + {at} + 48]",
                "movntps [{to} + {at}], {a}",
                "movntps [{to} + {at} + 16], {b}",
                "movntps [{to} + {at} + 32], {c}",
                "movntps [{to} + {at} + 48], {d}",
                "add {at}, 64",
                "cmp {at}, {end}",
                "jb 2b",
                "sfence",
                from = in(reg) source.as_ptr(),
                to = in(reg) destination.as_ptr(),
                at = inout(reg) head => _,
                end = in(reg) tail,
                a = out(xmm_reg) _,
                b = out(xmm_reg) _,
                c = out(xmm_reg) _,
                d = out(xmm_reg) _,
                options(nostack),
            );
        }
        copy(source.add(tail), destination.add(tail), len - tail);
    }
}

/// Starts taking the cache line of `address` away from the other cores that hold it. A plain
/// prefetch would leave them their copies, and the write to wait for those.
#[inline(always)]
pub(crate) fn claim(address: NonNull<u8>) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is only a hint, which the few CPUs that lack this one ignore.
    unsafe {
        core::arch::asm!("prefetchw [{}]", in(reg) address.addr().get(), options(nostack, nomem, preserves_flags));
    }
    let _ = address;
}

#[test]
fn a_copy_past_the_cache_moves_just_its_bytes_at_any_alignment() {
    let source: [u8; 400] = core::array::from_fn(|at| (at % 251) as u8 + 1);
    for (to, len) in (0..64).flat_map(|to| [0, 1, 63, 64, 65, 127, 128, 300].map(|len| (to, len))) {
        let (mut got, mut want) = ([0; 400], [0; 400]);
        want[to..][..len].copy_from_slice(&source[3..][..len]);
        let (from, to) = (NonNull::from(&source[3..]).cast(), NonNull::from(&mut got[to..]).cast());
        // SAFETY: both are longer than `len`.
        unsafe { copy_past_cache(from, to, len) };
        assert_eq!(got, want);
    }
}

#[test]
fn a_short_copy_moves_just_its_bytes_also_between_ranges_that_overlap() {
    for (to, len) in (0..40).flat_map(|to| (0..=70).map(move |len| (to, len))) {
        let mut got: [u8; 120] = core::array::from_fn(|at| at as u8);
        let mut want = got;
        want.copy_within(20..20 + len, to);
        let first = NonNull::from(&mut got).cast::<u8>();
        // SAFETY: both ranges lie within the array.
        unsafe { copy(first.add(20), first.add(to), len) };
        assert_eq!(got, want);
    }
}
