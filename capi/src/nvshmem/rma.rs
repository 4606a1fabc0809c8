//! Puts, gets, signals, atomics and waits, at once or on a stream.

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;

use farput::farput_core::{Transfer, f16};
use farput::nvshmem::format::attach::Wait;
use farput::untyped::{self, Atomic, AtomicOp, DataType, Returns, Signal, Width};
use farput::{Compare, Result, SignalOp};

use super::library::Library;
use super::lifecycle::running;
use super::streams::{Queue, local};
use crate::native::export::Enum;
use crate::shmem::call::Call;

/// `count` elements of `unit` bytes, as `struct move` in `calls.c`.
#[repr(C)]
struct Move {
    dest: *mut c_void,
    source: *const c_void,
    count: usize,
    unit: usize,
    pe: c_int,
    is_put: bool,
    blocks: bool,
}

impl Move {
    /// The names and addresses of the symmetric side and of the local one.
    fn sides(&self) -> [(&'static str, *const c_void); 2] {
        let (dest, source) = (("dest", self.dest.cast_const()), ("source", self.source));
        if self.is_put { [dest, source] } else { [source, dest] }
    }

    fn run(
        &self,
        call: Call,
        library: &Library,
        queue: Queue,
        signal: Option<Signal<'_>>,
    ) -> Result<()> {
        let ([(remote_name, remote), (name, address)], pe) =
            (self.sides(), library.pe(call, self.pe));
        // A copy onto itself changes nothing.
        let is_in_place = pe == library.context().pe() && remote == address;
        let len = if is_in_place { 0 } else { self.count.saturating_mul(self.unit) };
        let remote = library.symmetric(call, remote_name, remote, len);
        if len == 0 && signal.is_none() {
            return Ok(());
        }
        if let Some(stream) = library.stream(queue) {
            let (on, local) =
                (library.after_kernels(call, stream), local(call, name, address, len));
            return match signal {
                Some(Signal { variable, op, value }) if len == 0 => {
                    on.signal(variable.cast()?.at(0), op, value, pe)
                }
                Some(Signal { variable, op, value }) => {
                    on.put_signal(remote, local, variable.cast()?.at(0), op, value, pe)
                }
                None if self.is_put => on.put(remote, local, pe),
                None => on.get(local, remote, pe),
            };
        }
        let local = if len == 0 { NonNull::dangling() } else { call.buffer(name, address) };
        let returns = if self.blocks { Returns::WhenDone } else { Returns::WhenStarted };
        // SAFETY: the program vouches for its buffer, for as long as NVSHMEM says.
        unsafe {
            match self.is_put {
                true => library.host().put(remote, local, signal, pe, returns),
                false => library.host().get(local, remote, pe, returns),
            }
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn farputi_nvshmem_copy(call: Call, queue: Queue, copy: &Move) {
    call.check(copy.run(call, &running(call), queue, None));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn farputi_nvshmem_put_signal(
    call: Call,
    queue: Queue,
    copy: &Move,
    variable: *const c_void,
    value: u64,
    op: c_int,
) {
    let op = match op {
        9 => SignalOp::Set,
        10 => SignalOp::Add,
        _ => {
            call.fail(format_args!("sig_op is {op}: use NVSHMEM_SIGNAL_SET or NVSHMEM_SIGNAL_ADD"))
        }
    };
    let library = running(call);
    let signal = Signal { variable: library.symmetric(call, "sig_addr", variable, 8), op, value };
    call.check(copy.run(call, &library, queue, Some(signal)));
}

fn unsigned(bytes: usize) -> DataType {
    [DataType::U8, DataType::U16, DataType::U32, DataType::U64][bytes.ilog2() as usize]
}

#[unsafe(no_mangle)]
unsafe extern "C" fn farputi_nvshmem_strided(
    call: Call,
    queue: Queue,
    copy: &Move,
    dest_stride: isize,
    source_stride: isize,
) {
    let (library, &Move { dest, source, count, unit, .. }) = (running(call), copy);
    let lens = [("dst", dest_stride), ("sst", source_stride)]
        .map(|(name, stride)| call.extent(name, stride, 1, count).saturating_mul(unit));
    let [dest_step, source_step] =
        [dest_stride, source_stride].map(|stride| (stride as usize).wrapping_mul(unit));
    if count <= 1 || [dest_step, source_step] == [unit; 2] {
        return call.check(copy.run(call, &library, queue, None));
    }
    let Some(stream) = library.stream(queue) else {
        for nth in 0..count {
            let (dest, source) = (
                dest.wrapping_byte_add(nth * dest_step),
                source.wrapping_byte_add(nth * source_step),
            );
            let one = Move { dest, source, count: 1, blocks: false, ..*copy };
            call.check(one.run(call, &library, queue, None));
        }
        return call.check(library.context().quiet());
    };
    let (on, pe) = (library.after_kernels(call, stream), library.pe(call, copy.pe));
    // An element of 16 bytes is moved as its two halves.
    let word = unit.min(8);
    let (to_stride, from_stride, data_type) =
        (dest_step / word, source_step / word, unsigned(word));
    for skipped in (0..unit).step_by(word) {
        let (dest, source) = (dest.wrapping_byte_add(skipped), source.wrapping_byte_add(skipped));
        let [dest_len, source_len] = lens.map(|len| len - skipped);
        call.check(if copy.is_put {
            let (to, from) = (
                library.symmetric(call, "dest", dest, dest_len),
                local(call, "source", source, source_len),
            );
            untyped::stream::put_strided(
                &on,
                (to, to_stride),
                (from, from_stride),
                count,
                data_type,
                pe,
            )
        } else {
            let (to, from) = (
                local(call, "dest", dest, dest_len),
                library.symmetric(call, "source", source, source_len),
            );
            untyped::stream::get_strided(
                &on,
                (to, to_stride),
                (from, from_stride),
                count,
                data_type,
                pe,
            )
        });
    }
}

fn width(bytes: usize) -> Width {
    if bytes == 4 { Width::Bits32 } else { Width::Bits64 }
}

/// A scalar is stored whole, since a wait may be watching it.
#[unsafe(no_mangle)]
extern "C" fn farputi_nvshmem_p(
    call: Call,
    queue: Queue,
    dest: *mut c_void,
    value: u64,
    len: usize,
    pe: c_int,
) {
    let library = running(call);
    let (to, pe) = (library.symmetric(call, "dest", dest, len), library.pe(call, pe));
    if !dest.addr().is_multiple_of(len) {
        call.fail(format_args!("dest ({dest:p}) is not aligned to its {len} bytes"));
    }
    call.check(match library.stream(queue).map(|stream| library.after_kernels(call, stream)) {
        Some(on) if len < 4 => on.put(to, library.narrow(call, value as u16, len), pe),
        Some(on) => untyped::stream::atomic(
            &on,
            None,
            to,
            Atomic::new(AtomicOp::Swap, width(len), value),
            pe,
        ),
        // SAFETY: there is no buffer, and the scalar is aligned.
        None => unsafe {
            library.context().transfer(pe, to.offset(), Transfer::Store { value, len }, None)
        },
    });
}

/// Waits for a stream, for a call that returns a value in its order.
#[unsafe(no_mangle)]
unsafe extern "C" fn farputi_nvshmem_await(call: Call, queue: Queue) {
    let library = running(call);
    if let Some((stream, cuda)) = library.stream(queue).zip(library.cuda.as_ref()) {
        // SAFETY: the program vouches for its stream.
        while !call.check(unsafe { cuda.has_ended(stream) }) {
            std::thread::yield_now();
        }
        call.check(library.quiet());
    }
}

/// With `expected` it is a compare-and-swap, whatever `op` says.
#[unsafe(no_mangle)]
extern "C" fn farputi_nvshmem_atomic(
    call: Call,
    dest: *const c_void,
    len: usize,
    op: Enum<AtomicOp>,
    value: u64,
    expected: Option<&u64>,
    fetches: bool,
    pe: c_int,
) -> u64 {
    let library = running(call);
    let (word, pe) = (library.symmetric(call, "dest", dest, len), library.pe(call, pe));
    let atomic = match expected {
        Some(&expected) => {
            Atomic::new(AtomicOp::CompareSwap, width(len), value).expecting(expected)
        }
        None => Atomic::new(op.known().expect("calls.c names it"), width(len), value),
    };
    call.check(match fetches {
        true => library.host().fetch_atomic(word, atomic, pe),
        false => library.host().atomic(word, atomic, pe).map(|()| 0),
    })
}

/// No network adds 16-bit floats, so this swaps the word around one until that has not changed.
#[unsafe(no_mangle)]
extern "C" fn farputi_nvshmem_add_half(
    call: Call,
    dest: *const c_void,
    value: u16,
    pe: c_int,
) -> u16 {
    let (library, shift) = (running(call), dest.addr() % 4 * 8);
    if !dest.addr().is_multiple_of(2) {
        call.fail(format_args!("dest ({dest:p}) is not aligned to its 2 bytes"));
    }
    let word = call
        .check(library.symmetric(call, "dest", dest.map_addr(|at| at & !3), 4).cast::<u32>())
        .at(0);
    let (pe, mut seen) = (library.pe(call, pe), 0_u32);
    loop {
        let old = (seen >> shift) as u16;
        let sum = (f16::from_bits(old) + f16::from_bits(value)).to_bits();
        match call.check(library.context().compare_swap(
            word,
            seen,
            seen ^ u32::from(old ^ sum) << shift,
            pe,
        )) {
            found if found == seen => return old,
            found => seen = found,
        }
    }
}

/// Waits until each of `count` variables, but those with a `status`, compares so with `value` or with
/// its own of `values`. The GPU reads both arrays when the stream gets there.
#[unsafe(no_mangle)]
unsafe extern "C" fn farputi_nvshmem_wait(
    call: Call,
    queue: Queue,
    variables: *const c_void,
    count: usize,
    data_type: Enum<DataType>,
    status: *const c_int,
    comparison: c_int,
    value: u64,
    values: *const u8,
) {
    use Compare::{Eq, Ge, Gt, Le, Lt, Ne};
    let Some(&compare) = [Eq, Ne, Gt, Le, Lt, Ge].get(comparison as usize) else {
        call.fail(format_args!("cmp is {comparison}: use one of the NVSHMEM_CMP_ constants"))
    };
    let (library, data_type) = (running(call), data_type.known().expect("calls.c names it"));
    let each = data_type.size();
    let all = library.symmetric(call, "ivars", variables, count.saturating_mul(each));
    let Some(stream) = library.stream(queue) else {
        // SAFETY: the program vouches for both arrays, which are the host's where it has no GPU.
        let is_watched = |&nth: &usize| status.is_null() || unsafe { status.add(nth).read() } == 0;
        for nth in (0..count).filter(is_watched) {
            let mut bits = value.to_le_bytes();
            if !values.is_null() {
                // SAFETY: as above.
                unsafe { values.add(nth * each).copy_to(bits.as_mut_ptr(), each) };
            }
            let variable = call.check(all.slice(nth * each..(nth + 1) * each));
            call.check(library.host().wait_until(
                variable,
                data_type,
                compare,
                u64::from_le_bytes(bits),
            ));
        }
        return;
    };
    if status.is_null() && values.is_null() {
        return call.check(untyped::stream::wait_until_all(
            &library.on(call, stream),
            all,
            data_type,
            compare,
            value,
        ));
    }
    let Some(module) = library.runtime().modules().into_iter().next() else {
        call.fail(
            "a status or a vector needs a module of kernels: build a CUDA source with farput-nvcc",
        )
    };
    let is_signed = matches!(data_type, DataType::I16 | DataType::I32 | DataType::I64).into();
    let [variables, count, bytes_each, compare, status, values] =
        [variables.addr(), count, each, comparison as usize, status.addr(), values.addr()]
            .map(|n| n as u64);
    // SAFETY: the program vouches for its stream and its arrays.
    call.check(unsafe {
        module.wait_on(
            stream,
            Wait { variables, count, bytes_each, is_signed, compare, status, values, value },
        )
    });
}

#[unsafe(no_mangle)]
extern "C" fn farputi_nvshmem_fence(call: Call) {
    let library = running(call);
    // What kernels have sent is in another queue than what the host sends next.
    call.check(library.quiet_kernels().and_then(|()| library.context().fence()));
}

#[unsafe(no_mangle)]
extern "C" fn farputi_nvshmem_quiet(call: Call, queue: Queue) {
    let library = running(call);
    let Some(stream) = library.stream(queue) else { return call.check(library.quiet()) };
    // Every other operation on a stream completes itself.
    call.check(library.context().quiet());
    library.after_kernels(call, stream);
}
