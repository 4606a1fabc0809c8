//! The faults of particular MPI libraries, played on any library through MPI's profiling interface.
//!
//! The functions here take the place of the library's in this test program, and pass each call on
//! unless a test has chosen a fault.

use std::ffi::{c_char, c_int, c_void};
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Mutex, OnceLock};
use std::thread;

use farput::Compare;
use mpi::ffi::{self, MPI_Aint, MPI_Comm, MPI_Datatype, MPI_Op, MPI_Status, MPI_Win};

use crate::launch::{Launch, builder};

#[derive(Debug, PartialEq)]
enum Fault {
    /// MPICH over libfabric's `tcp`: a small put arrives in parts, and only a get waits for the last.
    Libfabric,
    /// Open MPI over UCX: a probe does next to nothing for windows.
    IdleProbe,
}

static FAULT: OnceLock<Fault> = OnceLock::new();

/// The second half of a put.
struct Late(Vec<u8>, c_int, MPI_Aint, MPI_Win);

// SAFETY: a handle is only a name.
unsafe impl Send for Late {}

static LATE: Mutex<Vec<Late>> = Mutex::new(Vec::new());

/// Whether an atomic has had a datatype for floats.
static USED_FLOATS: OnceLock<()> = OnceLock::new();

/// The bytes that have been put since the last flush, which a library may be keeping in its queues.
static QUEUED: AtomicUsize = AtomicUsize::new(0);

/// Defines a function that runs `$first`, which may return, and then calls the library's.
macro_rules! intercept {
    ($name:ident, $real:ident($($argument:ident: $type:ty),*) $first:block) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> c_int {
            // SAFETY: the arguments are valid for the library's function, and are used as it would.
            unsafe {
                $first
                ffi::$real($($argument),*)
            }
        }
    };
}

intercept!(MPI_Get_library_version, PMPI_Get_library_version(text: *mut c_char, len: *mut c_int) {
    if FAULT.get() == Some(&Fault::Libfabric) {
        libc::strcpy(text, c"MPICH Version: 5.0.2\nMPICH Device: ch4:ofi".as_ptr());
        return 0;
    }
});

intercept!(MPI_Put, PMPI_Put(from: *const c_void, len: c_int, kind: MPI_Datatype, rank: c_int,
    at: MPI_Aint, same_len: c_int, same_kind: MPI_Datatype, window: MPI_Win) {
    QUEUED.fetch_add(len as usize, Relaxed);
    if FAULT.get() == Some(&Fault::Libfabric) && len <= 64 {
        let (half, bytes) = (len / 2, std::slice::from_raw_parts(from.cast::<u8>(), len as usize));
        let late = Late(bytes[half as usize..].to_vec(), rank, at + half as MPI_Aint, window);
        LATE.lock().unwrap().push(late);
        return ffi::PMPI_Put(from, half, kind, rank, at, half, kind, window);
    }
});

intercept!(MPI_Get, PMPI_Get(into: *mut c_void, len: c_int, kind: MPI_Datatype, rank: c_int,
    at: MPI_Aint, same_len: c_int, same_kind: MPI_Datatype, window: MPI_Win) {
    let is_before = |late: &mut Late| (late.1, late.3) == (rank, window);
    for Late(bytes, rank, at, window) in LATE.lock().unwrap().extract_if(.., is_before) {
        let (len, byte) = (bytes.len() as c_int, ffi::RSMPI_UINT8_T);
        ffi::PMPI_Put(bytes.as_ptr().cast(), len, byte, rank, at, len, byte, window);
        ffi::PMPI_Win_flush(rank, window);
    }
});

intercept!(MPI_Win_flush, PMPI_Win_flush(rank: c_int, window: MPI_Win) {
    QUEUED.store(0, Relaxed);
});

intercept!(MPI_Iprobe, PMPI_Iprobe(from: c_int, tag: c_int, ranks: MPI_Comm, found: *mut c_int,
    status: *mut MPI_Status) {
    if FAULT.get() == Some(&Fault::IdleProbe) {
        *found = 0;
        return 0;
    }
});

intercept!(MPI_Accumulate, PMPI_Accumulate(from: *const c_void, len: c_int, kind: MPI_Datatype,
    rank: c_int, at: MPI_Aint, same_len: c_int, same_kind: MPI_Datatype, op: MPI_Op, window: MPI_Win) {
    [ffi::RSMPI_FLOAT, ffi::RSMPI_DOUBLE].contains(&kind).then(|| USED_FLOATS.set(()));
});

intercept!(MPI_Fetch_and_op, PMPI_Fetch_and_op(from: *const c_void, old: *mut c_void,
    kind: MPI_Datatype, rank: c_int, at: MPI_Aint, op: MPI_Op, window: MPI_Win) {
    [ffi::RSMPI_FLOAT, ffi::RSMPI_DOUBLE].contains(&kind).then(|| USED_FLOATS.set(()));
});

#[test]
fn a_quiet_delivers_a_small_put_that_a_flush_would_not() {
    Launch::of(2).like_a_network().run(|| {
        FAULT.set(Fault::Libfabric).unwrap();
        let job = builder().start().unwrap();
        let pe = job.context();
        let words = pe.alloc_zeroed::<u64>(2).unwrap();
        if pe.pe() == 0 {
            pe.put(&words, &[u64::MAX], 1).unwrap();
            pe.quiet().unwrap();
            pe.inc(words.at(1), 1).unwrap();
        } else {
            pe.wait_until(words.at(1), Compare::Eq, 1).unwrap();
            assert_eq!(pe.g(words.at(0), 1), Ok(u64::MAX));
        }
    });
}

#[test]
fn a_scalar_arrives_whole_where_a_put_may_not() {
    Launch::of(2).like_a_network().run(|| {
        FAULT.set(Fault::Libfabric).unwrap();
        let job = builder().start().unwrap();
        let pe = job.context();
        let (wide, narrow) =
            (pe.alloc_zeroed::<u64>(1).unwrap(), pe.alloc_zeroed::<u16>(1).unwrap());
        pe.p(wide.at(0), u64::MAX, 1 - pe.pe()).unwrap();
        pe.p(narrow.at(0), u16::MAX, 1 - pe.pe()).unwrap();
        assert_eq!(pe.wait_until(wide.at(0), Compare::Ne, 0), Ok(u64::MAX));
        assert_eq!(pe.wait_until(narrow.at(0), Compare::Ne, 0), Ok(u16::MAX));
    });
}

#[test]
fn a_pe_that_computes_serves_its_peers_where_a_probe_would_not() {
    Launch::of(2).like_a_network().run(|| {
        FAULT.set(Fault::IdleProbe).unwrap();
        let job = builder().start().unwrap();
        let pe = job.context();
        let word = pe.alloc_zeroed::<u64>(1).unwrap();
        if pe.pe() == 0 {
            return (0..5).for_each(|nth| assert_eq!(pe.fetch_add(word.at(0), 1, 1), Ok(nth)));
        }
        // SAFETY: an aligned word of this PE's heap.
        let own = unsafe { AtomicU64::from_ptr(pe.address(&word, 1).unwrap().unwrap().as_ptr()) };
        while own.load(Acquire) < 5 {
            thread::yield_now();
        }
    });
}

/// MPI promises atomicity only among operations with the same datatype.
#[test]
fn floats_are_added_with_the_datatype_that_swaps_them() {
    Launch::of(2).like_a_network().run(|| {
        let job = builder().start().unwrap();
        let (pe, other) = (job.context(), 1 - job.context().pe());
        let (wide, narrow) =
            (pe.alloc_zeroed::<f64>(1).unwrap(), pe.alloc_zeroed::<f32>(1).unwrap());
        pe.add(wide.at(0), 1.5, other).unwrap();
        pe.quiet().unwrap();
        assert_eq!(pe.swap(wide.at(0), 0.0, other), Ok(1.5));
        assert_eq!(pe.swap(narrow.at(0), 2.0, other), Ok(0.0));
        assert_eq!(pe.fetch_add(narrow.at(0), 0.25, other), Ok(2.0));
        assert_eq!(pe.fetch(narrow.at(0), other), Ok(2.25));
        assert_eq!(USED_FLOATS.get(), None);
    });
}

#[test]
fn puts_with_no_quiet_leave_a_bounded_amount_in_the_librarys_queues() {
    Launch::of(2).run(|| {
        let job = builder().start().unwrap();
        let pe = job.context();
        let data = pe.alloc_zeroed::<u8>(1024).unwrap();
        let put = |_| {
            pe.put(&data, &[7; 1024], 1 - pe.pe()).unwrap();
            QUEUED.load(Relaxed)
        };
        let most = (0..12 << 10).map(put).max().unwrap();
        assert!((1024..=5 << 20).contains(&most), "{most} bytes");
        pe.barrier_all().unwrap();
        assert_eq!(pe.g(data.at(1023), pe.pe()), Ok(7));
    });
}
