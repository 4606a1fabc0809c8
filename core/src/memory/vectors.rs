//! Copies on x86-64, where vector moves beat a call of the C library.
//!
//! The C library copies middling sizes with `rep movsb`. That is slow to start, slower when the two sides are
//! not aligned alike, and on some CPUs 15 times slower when the destination is a few bytes further
//! into its page than the source. A loop of vector moves avoids all three.

use core::ptr::NonNull;

// The first CPUs with AVX-512 slow down when they use it. Those with VBMI2 too do not.
cpufeatures::new!(has_fast_avx512, "avx512f", "avx512vbmi2");
cpufeatures::new!(has_avx2, "avx2");

/// For these sizes, a call takes longer than the copy.
pub(super) const SHORTEST: core::ops::RangeInclusive<usize> = 32..=64;
/// Up to this size the C library uses vectors itself.
pub(super) const LONGEST_SHORT_COPY: usize = 2048;
/// Up to this, both sides fit in the first-level cache, where vectors are the fastest way.
const FITS_CACHE: usize = 20 << 10;
/// Beyond this, the C library uses vectors again.
const LONGEST: usize = 1 << 20;

const PAGE: usize = 4096;
const LINE: usize = 64;

/// Copies the first 32 bytes and the last 32. It reads all before it writes, so the ranges may overlap.
///
/// # Safety
///
/// As for [`copy`](super::copy), and `len` is one of [`SHORTEST`].
#[inline(always)]
pub(super) unsafe fn copy_shortest(to: *mut u8, from: *const u8, len: usize) {
    // SAFETY: each move lies within `len` bytes, and needs no alignment.
    unsafe {
        core::arch::asm!(
            "movups {a}, [{from}]",
            "movups {b}, [{from} + 16]",
            "movups {c}, [{from} + {len} - 32]",
            "movups {d}, [{from} + {len} - 16]",
            "movups [{to}], {a}",
            "movups [{to} + 16], {b}",
            "movups [{to} + {len} - 32], {c}",
            "movups [{to} + {len} - 16], {d}",
            from = in(reg) from,
            to = in(reg) to,
            len = in(reg) len,
            a = out(xmm_reg) _,
            b = out(xmm_reg) _,
            c = out(xmm_reg) _,
            d = out(xmm_reg) _,
            options(nostack, preserves_flags),
        );
    }
}

/// Defines a function that copies `count` blocks of four vectors, `step` bytes apart from `at` on.
macro_rules! block_copier {
    ($name:ident, $width:literal, $move:literal, $a:literal, $b:literal, $c:literal, $d:literal) => {
        /// # Safety
        ///
        /// The CPU has these vectors, `count` is not 0, and the blocks are valid on both sides.
        #[inline(always)]
        unsafe fn $name(from: *const u8, to: *mut u8, at: usize, step: isize, count: usize) {
            // SAFETY: the caller's promise. The registers that it changes are among the ABI's.
            unsafe {
                core::arch::asm!(
                    "2:",
                    concat!($move, " ", $a, ", [rsi + rax]"),
                    concat!($move, " ", $b, ", [rsi + rax + {width}]"),
                    concat!($move, " ", $c, ", [rsi + rax + 2 * {width}]"),
                    concat!($move, " ", $d, ", [rsi + rax + 3 * {width}]"),
                    concat!($move, " [rdi + rax], ", $a),
                    concat!($move, " [rdi + rax + {width}], ", $b),
                    concat!($move, " [rdi + rax + 2 * {width}], ", $c),
                    concat!($move, " [rdi + rax + 3 * {width}], ", $d),
                    "add rax, rdx",
                    "dec rcx",
                    "jnz 2b",
                    "vzeroupper",
                    width = const $width,
                    in("rsi") from,
                    in("rdi") to,
                    in("rax") at,
                    in("rdx") step,
                    in("rcx") count,
                    clobber_abi("C"),
                    options(nostack),
                );
            }
        }
    };
}

block_copier!(blocks_of_128, 32, "vmovdqu", "ymm0", "ymm1", "ymm2", "ymm3");
block_copier!(blocks_of_256, 64, "vmovdqu64", "zmm0", "zmm1", "zmm2", "zmm3");

/// A `memmove` that uses vectors where those are faster than the C library would be.
///
/// # Safety
///
/// As for [`copy`](super::copy), which must call it from assembly. `len` is more than
/// [`LONGEST_SHORT_COPY`].
pub(super) unsafe extern "C" fn copy(to: *mut u8, from: *const u8, len: usize) -> *mut u8 {
    let ahead = to.addr().wrapping_sub(from.addr()) % PAGE;
    let (is_misaligned, fits_cache) = (!ahead.is_multiple_of(LINE), len <= FITS_CACHE);
    let is_faster = fits_cache || is_misaligned && ahead < LINE && len <= LONGEST;
    let suits = is_faster && from.addr().abs_diff(to.addr()) >= len;
    // A load waits for an earlier store at the same place within a page. So where the destination
    // is ahead, the copy runs backwards, unless it needs the prefetcher more.
    let backwards = is_misaligned && ahead < PAGE / 2 && fits_cache;
    // SAFETY: the caller's promise is passed on. Vectors are used only on disjoint ranges, and on a
    // CPU that has them.
    unsafe {
        let sides = (NonNull::new_unchecked(from.cast_mut()), NonNull::new_unchecked(to));
        if suits && has_fast_avx512::get() {
            in_blocks::<256>(sides.0, sides.1, len, backwards);
        } else if suits && is_misaligned && has_avx2::get() {
            in_blocks::<128>(sides.0, sides.1, len, backwards);
        } else {
            return super::memmove(to, from, len);
        }
    }
    to
}

/// # Safety
///
/// As for [`copy`], the ranges are disjoint, and the CPU has vectors of a quarter of `BLOCK`.
#[inline(always)]
unsafe fn in_blocks<const BLOCK: usize>(
    from: NonNull<u8>,
    to: NonNull<u8>,
    len: usize,
    backwards: bool,
) {
    // SAFETY: every block below lies within `len` bytes, which are several blocks.
    let copy = |at, step, count| unsafe {
        match BLOCK {
            128 => blocks_of_128(from.as_ptr(), to.as_ptr(), at, step, count),
            _ => blocks_of_256(from.as_ptr(), to.as_ptr(), at, step, count),
        }
    };
    // The blocks in the middle fill whole lines of the destination. One at each end overlaps them.
    let (last, to) = (len - BLOCK, to.addr().get());
    if backwards {
        let first = last - (to + last) % LINE;
        copy(first, -(BLOCK as isize), first.div_ceil(BLOCK));
    } else {
        let first = to.wrapping_neg() % LINE;
        copy(first, BLOCK as isize, (last - first).div_ceil(BLOCK));
    }
    copy(0, last as isize, 2);
}

#[test]
fn vectors_move_just_their_bytes_at_any_alignment_in_both_directions() {
    type Copy = unsafe fn(NonNull<u8>, NonNull<u8>, usize, bool);
    let ways: [(bool, Copy); 2] =
        [(has_avx2::get(), in_blocks::<128>), (has_fast_avx512::get(), in_blocks::<256>)];
    let source: [u8; 2700] = core::array::from_fn(|at| (at % 251) as u8 + 1);
    for (_, copy) in ways.into_iter().filter(|&(is_there, _)| is_there) {
        for (to, len) in
            (0..LINE).flat_map(|to| [2049, 2175, 2304, 2305, 2559].map(|len| (to, len)))
        {
            for backwards in [false, true] {
                let (mut got, mut want) = ([0; 2700], [0; 2700]);
                want[to..][..len].copy_from_slice(&source[3..][..len]);
                let (from, into) = (NonNull::from(&source[3..]), NonNull::from(&mut got[to..]));
                // SAFETY: both are longer than `len`, and the CPU has these vectors.
                unsafe { copy(from.cast(), into.cast(), len, backwards) };
                assert_eq!(got, want);
            }
        }
    }
}
