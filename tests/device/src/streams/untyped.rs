//! The calls on a stream that take their element type as a value.

use farput::gpu::Buffer;
use farput::untyped::{Atomic, AtomicOp, DataType, Width, stream};
use farput::{Compare, Element, GpuArray, Reduction, Slice, Symmetric};

use super::cases::with_neighbours;
use super::queue::Queue;
use crate::arrays::{expect, holding};
use crate::form::Rig;
use crate::{Outcome, ensure};

pub fn bytes<'a, T: Element>(array: &'a Symmetric<'_, T>) -> Slice<'a, u8> {
    Slice::from(array).as_bytes()
}

pub fn calls(rig: &Rig<'_>) -> Outcome {
    use AtomicOp::{Add, And, CompareSwap, Fetch, FloatAdd, Or, Swap, Xor};
    let (pe, [me, next, previous]) = with_neighbours(rig);
    let source = holding(pe, &[-1, 0, -(me as i16) - 2])?;
    let (put, got) = (pe.alloc_zeroed::<i16>(2)?, Buffer::<i16>::zeroed(&rig.platform, 2)?);
    let (words, olds) = (pe.alloc_zeroed::<u32>(2)?, pe.alloc_zeroed::<u32>(8)?);
    let (floats, block) = (holding(pe, &vec![0.5_f32; pe.size()])?, pe.alloc_zeroed::<f32>(1)?);
    let queue = Queue::new(rig)?;
    let (on, team) = (&queue.on(), &pe.team_world());

    // SAFETY: the buffer has these 4 bytes.
    let got_bytes = unsafe { GpuArray::from_raw(got.address(), 4) };
    stream::put_strided(on, (bytes(&put), 1), (bytes(&source).into(), 2), 2, DataType::I16, next)?;
    stream::get_strided(on, (got_bytes, 1), (bytes(&source), 2), 2, DataType::I16, next)?;
    stream::wait_until_all(on, bytes(&put), DataType::I16, Compare::Lt, 0)?;

    // Each of the first five is done once with its old value and once without.
    let one = 1.0_f32.to_bits().into();
    let steps = [
        (Swap, 6),
        (Add, 3),
        (And, 10),
        (Or, 1),
        (Xor, 2),
        (CompareSwap, 0),
        (FloatAdd, one),
        (Fetch, 0),
    ];
    for (nth, (op, operand)) in steps.into_iter().enumerate() {
        let atomic = Atomic::new(op, Width::Bits32, operand).expecting(11);
        stream::atomic(
            on,
            Some(bytes(&olds).slice(4 * nth..)?.into()),
            bytes(&words),
            atomic,
            next,
        )?;
        if nth < 5 {
            stream::atomic(on, None, bytes(&words).slice(4..)?, atomic, next)?;
        }
    }

    let (sum, all) = (Reduction::Sum, bytes(&floats));
    stream::reduce_scatter(on, team, bytes(&block).into(), all, DataType::F32, sum)?;
    stream::reduce(on, team, all, all, DataType::F32, sum)?;
    let misaligned = stream::reduce(on, team, all, all.slice(1..)?, DataType::F32, sum);
    ensure(
        misaligned.is_err() && got_bytes.slice(1..3)?.cast::<i16>().is_err(),
        "both are refused",
    )?;
    queue.finish()?;

    expect(pe, &put, [-1, -(previous as i16) - 2])?;
    ensure(got.to_vec()? == [-1, -(next as i16) - 2], "the strided get is right")?;
    expect(pe, &olds, [0, 6, 9, 8, 9, 11, 0, one as u32]).and(expect(
        pe,
        &words,
        [one as u32, 11],
    ))?;
    let total = pe.size() as f32 / 2.0;
    expect(pe, &block, [total]).and(expect(pe, &floats, vec![total; pe.size()]))
}
