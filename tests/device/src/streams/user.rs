//! Cases for the C++ API, through `stream_user.cu`.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use libloading::Library;

use super::cases::with_neighbours;
use super::queue::{Queue, compile_for_cpu};
use crate::arrays::{expect, holding};
use crate::form::Rig;
use crate::{Outcome, ensure};

/// nvcc's output, for a GPU.
pub fn library() -> std::io::Result<std::path::PathBuf> {
    Ok(std::env::current_exe()?.with_file_name("stream_user.so"))
}

/// A function of the library.
///
/// # Safety
///
/// `T` is its type.
unsafe fn function<T: Copy>(rig: &Rig<'_>, name: &str) -> Outcome<T> {
    static LIBRARY: OnceLock<Outcome<Library>> = OnceLock::new();
    let open = || {
        if !rig.form.is_gpu() {
            return compile_for_cpu(include_str!("../../stream_user.cu"), &[]);
        }
        // SAFETY: as it loads, it only registers its kernels.
        Ok(unsafe { Library::new(library()?) }?)
    };
    let library = LIBRARY.get_or_init(open).as_ref().map_err(ToString::to_string)?;
    // SAFETY: the caller vouches for the type.
    Ok(*unsafe { library.get::<T>(name.as_bytes()) }?)
}

fn succeeded(line: c_int) -> Outcome {
    ensure(line == 0, &format!("the call at stream_user.cu:{line} succeeds"))
}

type Exercise =
    extern "C" fn(&[u64; 32], *mut c_void, &[u64; 6], &[u64; 11], c_int, c_int) -> c_int;

pub fn exercise(rig: &Rig<'_>) -> Outcome {
    const COUNT: usize = 9000;
    const STRIDED: usize = 2100;
    let (pe, [me, next, previous]) = with_neighbours(rig);
    let (size, all) = (pe.size(), COUNT * pe.size());
    let values = |owner: usize| (0..all).map(move |at| (at + 1_000_000 * owner) as u64);
    let source = holding(pe, &values(me).collect::<Vec<u64>>())?;
    let zeros = [all, all, 2 * STRIDED, all, all, all, all, COUNT, 9]
        .map(|len| pe.alloc_zeroed::<u64>(len));
    let zeros = zeros.into_iter().collect::<Result<Vec<_>, _>>()?;
    let mut arrays = [COUNT as u64; 11];
    for (word, array) in arrays[1..].iter_mut().zip([&source].into_iter().chain(&zeros)) {
        *word = rig.device.address(array)?;
    }
    let backwards = pe.split_strided(&pe.team_world(), size - 1, -1, size)?.ok_or("no member")?;
    let (handle, team) = (rig.device.handle().to_words(), rig.device.team(&backwards)?);
    // SAFETY: these are the functions' types.
    let (prepare, exercise): (extern "C" fn() -> c_int, Exercise) =
        unsafe { (function(rig, "prepare")?, function(rig, "exercise")?) };
    ensure(prepare() == 0, "its kernels load")?;
    let queue = Queue::new(rig)?;
    let (size_in_c, next_in_c) = (size as c_int, next as c_int);
    queue.replay(1, || {
        succeeded(exercise(&handle, queue.raw(), &team.to_words(), &arrays, size_in_c, next_in_c))
    })?;

    let [put, got, strided, spread, joined, swapped, sums, maxima, words] = &zeros[..] else {
        unreachable!("there are nine")
    };
    let block = |owner: usize, nth: usize| values(owner).skip(nth * COUNT).take(COUNT);
    expect(pe, put, values(previous)).and(expect(pe, got, values(me)))?;
    expect(
        pe,
        strided,
        values(previous).zip(values(next).step_by(2)).take(STRIDED).flat_map(<[u64; 2]>::from),
    )?;
    expect(pe, spread, values(size - 1))?;
    expect(pe, joined, (0..size).flat_map(|owner| block(owner, 0)))?;
    expect(pe, swapped, (0..size).flat_map(|owner| block(owner, me)))?;
    expect(pe, sums, (0..all).map(|at| (size * at + 500_000 * size * (size - 1)) as u64))?;
    expect(pe, maxima, block(size - 1, me))?;
    expect(pe, words, [3, 10, 6, 7, 12, 8, 9, 10, 1_f32.to_bits().into()])
}

type PutOne = extern "C" fn(&[u64; 32], *mut c_void, u64, c_int) -> c_int;

/// After a put to a PE that does not exist, a good one is refused as it is called.
pub fn stopped(rig: &Rig<'_>) -> Outcome {
    const ILLEGAL_STATE: c_int = 401;
    let (pe, handle) = (rig.job.context(), rig.device.handle().to_words());
    let words = holding(pe, &[0_u64, 7])?;
    // SAFETY: this is the function's type.
    let put_one: PutOne = unsafe { function(rig, "put_one") }?;
    let (queue, address) = (Queue::new(rig)?, rig.device.address(&words)?);
    ensure(put_one(&handle, queue.raw(), address, 9) == 0, "the bad put is launched")?;
    ensure(queue.finish().is_err(), "it stops the device")?;
    ensure(put_one(&handle, queue.raw(), address, 0) == ILLEGAL_STATE, "the next is refused")?;
    expect(pe, &words, [0, 7])
}

type Fill = extern "C" fn(&[u64; 32], *mut c_void, u64, c_int) -> c_int;

/// The largest grids that two PEs may launch really are resident together.
pub fn fill_the_gpu(rig: &Rig<'_>) -> Outcome {
    let pe = rig.job.context();
    let arrived = pe.alloc_zeroed::<u64>(1)?;
    // SAFETY: these are the functions' types.
    let (largest, fill): (extern "C" fn(c_int) -> u64, Fill) =
        unsafe { (function(rig, "largest_grid")?, function(rig, "fill_the_gpu")?) };
    let (each, whole) = (largest(2), largest(1));
    ensure(each > 0 && each == whole / 2, "two PEs have half each")?;
    let (queue, handle) = (Queue::new(rig)?, rig.device.handle().to_words());
    succeeded(fill(&handle, queue.raw(), rig.device.address(&arrived)?, 2))?;
    queue.finish().and(expect(pe, &arrived, [2 * each]))
}
