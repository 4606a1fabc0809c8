//! Cases for the Rust API that every PE of a job runs together.

use std::time::Duration;

use farput::gpu::Buffer;
use farput::{Awaited, Compare, Context, CoreError, Float16, Reduction, Scalar, SignalOp};

use super::queue::Queue;
use crate::arrays::{expect, holding};
use crate::faults::{cause, ensure_refused};
use crate::form::Rig;
use crate::{Outcome, ensure};

/// This PE's context, its number, and those of the PEs after and before it.
pub fn with_neighbours<'a>(rig: &Rig<'a>) -> (Context<'a>, [usize; 3]) {
    let pe = rig.job.context();
    (pe, [0, 1, pe.size() - 1].map(|step| (pe.pe() + step) % pe.size()))
}

/// Bytes that differ with the PE and with their place. None is 0.
fn pattern(pe: usize, len: usize) -> Vec<u8> {
    (0..len).map(|at| ((at + 97 * pe) % 251) as u8 + 1).collect()
}

/// Puts and gets of these lengths, at odd addresses, from the heap and from elsewhere.
pub fn copies(rig: &Rig<'_>, lens: &[usize]) -> Outcome {
    let (pe, [me, next, previous]) = with_neighbours(rig);
    for &len in lens {
        let (source, elsewhere) = (
            holding(pe, &pattern(me, len))?,
            Buffer::from_slice(&rig.platform, &pattern(me, len))?,
        );
        let (put, signalled) = (pe.alloc_zeroed::<u8>(len + 2)?, pe.alloc_zeroed::<u8>(len)?);
        let (got, signal) = (Buffer::<u8>::zeroed(&rig.platform, len)?, pe.alloc_zeroed::<u64>(1)?);
        let echo = pe.alloc_zeroed::<u8>(len)?;
        let queue = Queue::new(rig)?;
        let on = queue.on();
        on.put(put.slice(1..)?, &source, next)?;
        on.get(&got, &source, next)?;
        on.put_signal(&signalled, &elsewhere, signal.at(0), SignalOp::Set, 9, next)?;
        on.wait_until(signal.at(0), Compare::Eq, 9)?;
        on.put(&echo, &signalled, previous)?;
        queue.finish()?;
        expect(pe, &put, [vec![0], pattern(previous, len), vec![0]].concat())?;
        expect(pe, &echo, pattern(me, len))?;
        ensure(got.to_vec()? == pattern(next, len), "the get is right")?;
    }
    Ok(())
}

pub fn strided_copies(rig: &Rig<'_>) -> Outcome {
    strided::<u8>(rig, 5)?;
    strided::<i16>(rig, 1)?;
    strided::<f32>(rig, 0)?;
    strided::<u64>(rig, 2100)
}

fn strided<T: Scalar + From<u8>>(rig: &Rig<'_>, count: usize) -> Outcome {
    let (pe, [me, next, previous]) = with_neighbours(rig);
    let values = |pe| pattern(pe, 3 * count).into_iter().map(T::from).collect::<Vec<T>>();
    let source = holding(pe, &values(me))?;
    let (put, got) = (pe.alloc_zeroed::<T>(2 * count)?, pe.alloc_zeroed::<T>(2 * count)?);
    let queue = Queue::new(rig)?;
    queue.on().put_strided(&put, 2, &source, 3, count, next)?;
    queue.on().get_strided(&got, 2, &source, 3, count, next)?;
    queue.finish()?;
    let spaced = |pe| values(pe).into_iter().step_by(3).flat_map(|value| [value, T::from(0)]);
    expect(pe, &put, spaced(previous)).and(expect(pe, &got, spaced(next)))
}

pub fn atomics(rig: &Rig<'_>) -> Outcome {
    const ROUNDS: usize = 40;
    let (pe, [_, next, _]) = with_neighbours(rig);
    let (narrow, olds) = (pe.alloc_zeroed::<i32>(3)?, pe.alloc_zeroed::<i32>(9)?);
    let (single, double) = (pe.alloc_zeroed::<f32>(2)?, pe.alloc_zeroed::<f64>(1)?);
    let counter = pe.alloc_zeroed::<u64>(1)?;
    let queue = Queue::new(rig)?;
    let (on, word, old) = (queue.on(), narrow.at(1), |nth: usize| olds.slice(nth..));
    on.set(word, -6, next)?;
    on.swap(old(0)?, word, 6, next)?;
    on.fetch_add(old(1)?, word, 1, next)?;
    on.compare_swap(old(2)?, word, 8, 99, next)?;
    on.compare_swap(old(3)?, word, 7, 12, next)?;
    on.fetch_and(old(4)?, word, 10, next)?;
    on.fetch_or(old(5)?, word, 9, next)?;
    on.fetch_xor(old(6)?, word, 3, next)?;
    on.and(word, 6, next).and(on.or(word, 3, next)).and(on.xor(word, 17, next))?;
    on.fetch(old(7)?, word, next)?;
    on.add(single.at(0), 0.5, next)?;
    on.fetch_add(single.slice(1..)?, single.at(0), 0.25, next)?;
    for _ in 0..ROUNDS {
        on.add(counter.at(0), 1 << 32, 0).and(on.add(double.at(0), 0.5, 0))?;
    }
    // The host's atomics contend with the stream's for the same words.
    std::thread::scope(|scope| {
        let host = scope.spawn(|| (0..ROUNDS).try_for_each(|_| pe.inc(counter.at(0), 0)));
        queue.synchronize()?;
        Outcome::Ok(host.join().expect("it does not panic")?)
    })?;
    queue.finish()?;
    expect(pe, &olds, [-6, 6, 7, 7, 12, 8, 9, 18, 0])?;
    expect(pe, &narrow, [0, 18, 0]).and(expect(pe, &single, [0.75, 0.5]))?;
    let all = if pe.pe() == 0 { (ROUNDS * pe.size()) as u64 } else { 0 };
    expect(pe, &counter, [all << 32 | all]).and(expect(pe, &double, [all as f64 / 2.0]))
}

/// Each wait would end too soon if it took its variable for another type.
pub fn waits(rig: &Rig<'_>) -> Outcome {
    held_back(rig, Compare::Gt, [-1_i8, 5, 6])?;
    held_back(rig, Compare::Lt, [40_000_u16, 5, 4])?;
    held_back(rig, Compare::Le, [-1.0_f32, -2.0, -2.0])?;
    held_back(rig, Compare::Ge, [-1_i64, 1 << 40, 1 << 40])?;
    held_back(rig, Compare::Ne, [-0.0_f64, 0.0, 1.0])
}

/// The host changes two variables from `before` to `after`, and the stream must wait for both.
fn held_back<T: Scalar>(
    rig: &Rig<'_>,
    compare: Compare,
    [before, value, after]: [T; 3],
) -> Outcome {
    let (pe, [me, ..]) = with_neighbours(rig);
    let (variables, passed) = (holding(pe, &[before; 2])?, pe.alloc_zeroed::<u64>(1)?);
    let queue = Queue::new(rig)?;
    queue.on().wait_until_all(&variables, compare, value)?;
    queue.on().signal(passed.at(0), SignalOp::Add, 1, me)?;
    let release = || {
        pe.write(variables.slice(..1)?, &[after])?;
        std::thread::sleep(Duration::from_millis(10));
        let early = pe.g(passed.at(0), me)?;
        pe.write(variables.slice(1..)?, &[after])?;
        ensure(early == 0, "the stream waits")
    };
    std::thread::scope(|scope| {
        let host = scope.spawn(release);
        queue.synchronize().and(host.join().expect("it does not panic"))
    })?;
    queue.finish().and(expect(pe, &passed, [1]))
}

/// Runs each collective on the world, and on a team of all PEs in reverse order.
pub fn collectives(rig: &Rig<'_>) -> Outcome {
    const EACH: usize = 40_003;
    let (pe, size) = (rig.job.context(), rig.job.context().size());
    let backwards = pe.split_strided(&pe.team_world(), size - 1, -1, size)?.ok_or("no member")?;
    for team in [&pe.team_world(), &backwards] {
        let (rank, all) = (team.rank(), EACH * size);
        let source = Buffer::from_slice(&rig.platform, &pattern(rank, all))?;
        let own = holding(pe, &pattern(rank, EACH))?;
        let (spread, joined, swapped) =
            (pe.alloc::<u8>(all)?, pe.alloc::<u8>(all)?, pe.alloc::<u8>(all)?);
        let queue = Queue::new(rig)?;
        let on = queue.on();
        on.sync(team)?;
        on.broadcast(team, &spread, &source, size - 1)?;
        on.fcollect(team, &joined, &own)?;
        on.alltoall(team, &swapped, &source)?;
        on.quiet().and(on.barrier(team))?;
        queue.finish()?;
        expect(pe, &spread, pattern(size - 1, all))?;
        expect(pe, &joined, (0..size).flat_map(|other| pattern(other, EACH)))?;
        let block = |other| pattern(other, all).into_iter().skip(rank * EACH).take(EACH);
        expect(pe, &swapped, (0..size).flat_map(block))?;
    }
    Ok(())
}

/// Each type, and each operator, gives what the host's reductions give.
pub fn reductions(rig: &Rig<'_>) -> Outcome {
    use Reduction::{And, Max, Min, Or, Product, Sum, Xor};
    macro_rules! each {
        ($($type:ty: $operators:expr,)*) => {$(
            like_the_hosts(rig, &$operators, |small| small as $type)?;
        )*};
    }
    each! {
        u8: [Max], u16: [Min], u32: [Max, And, Or], u64: [Min, Xor], i8: [Max], i16: [Min],
        i32: [Max, Sum], i64: [Min, Product], f32: [Sum, Max], f64: [Product, Min],
    }
    // Small whole numbers, whose sums are exact in both formats.
    let (pe, size) = (rig.job.context(), rig.job.context().size());
    let half = |value: usize| (((value as f32).to_bits() - (112 << 23)) >> 13) as u16;
    let bfloat = |value: usize| ((value as f32).to_bits() >> 16) as u16;
    let (halves, bfloats) =
        (holding(pe, &[half(pe.pe() + 1)])?, holding(pe, &vec![bfloat(3); size])?);
    let (queue, world) = (Queue::new(rig)?, pe.team_world());
    queue.on().reduce_float16(&world, &halves, &halves, Sum, Float16::Half)?;
    let own = bfloats.slice(pe.pe()..)?;
    queue.on().reduce_scatter_float16(&world, own, &bfloats, Sum, Float16::Bfloat16)?;
    queue.finish()?;
    expect(pe, &halves, [half(size * (size + 1) / 2)])?;
    expect(pe, &bfloats, (0..size).map(|at| bfloat(if at == pe.pe() { 3 * size } else { 3 })))
}

fn like_the_hosts<T: Scalar>(rig: &Rig<'_>, operators: &[Reduction], from: fn(i8) -> T) -> Outcome {
    const EACH: usize = 301;
    let (pe, all) = (rig.job.context(), EACH * rig.job.context().size());
    let values: Vec<T> = pattern(pe.pe(), all).into_iter().map(|byte| from(byte as i8)).collect();
    let (source, hosts) = (holding(pe, &values)?, pe.alloc::<T>(all)?);
    let (whole, block) = (pe.alloc::<T>(all)?, pe.alloc::<T>(EACH)?);
    let (queue, world, mut want) = (Queue::new(rig)?, pe.team_world(), values);
    for &operator in operators {
        pe.reduce(&world, &hosts, &source, operator)?;
        pe.read(&mut want, &hosts)?;
        queue.on().reduce(&world, &whole, &source, operator)?;
        queue.on().reduce_scatter(&world, &block, &source, operator)?;
        queue.finish()?;
        expect(pe, &whole, want.iter().copied())?;
        expect(pe, &block, want[pe.pe() * EACH..][..EACH].iter().copied())?;
    }
    Ok(())
}

/// Each replay moves all data one PE on and adds it up, so one that is lost or early shows.
pub fn graph(rig: &Rig<'_>) -> Outcome {
    const LEN: usize = 20_001;
    const TIMES: usize = 20;
    let (pe, [me, next, _]) = with_neighbours(rig);
    let (size, world) = (pe.size(), pe.team_world());
    let values = |owner: usize| (0..LEN as u64).map(move |at| at + 1_000_000 * owner as u64);
    let data = holding(pe, &values(me).collect::<Vec<u64>>())?;
    let (inbox, signal) = (pe.alloc_zeroed::<u64>(LEN)?, pe.alloc_zeroed::<u64>(1)?);
    let (total, gathered) = (holding(pe, &[1_u64])?, pe.alloc_zeroed::<u64>(size)?);
    let queue = Queue::new(rig)?;
    queue.replay(TIMES, || {
        let on = queue.on();
        on.put_signal(&inbox, &data, signal.at(0), SignalOp::Add, 1, next)?;
        on.wait_until(signal.at(0), Compare::Eq, 1)?;
        on.add(signal.at(0), u64::MAX, me)?;
        on.get(&data, &inbox, me)?;
        on.add(data.at(0), 1, me)?;
        on.reduce(&world, &total, &total, Reduction::Sum)?;
        on.fcollect(&world, &gathered, data.slice(..1)?)?;
        Ok(on.barrier(&world)?)
    })?;
    let origin = |holder: usize| (holder + TIMES * (size - 1)) % size;
    let first = |holder: usize| (1_000_000 * origin(holder) + TIMES) as u64;
    expect(pe, &data, [first(me)].into_iter().chain(values(origin(me)).skip(1)))?;
    expect(pe, &gathered, (0..size).map(first))?;
    expect(pe, &total, [(size as u64).pow(TIMES as u32)])
}

/// A bad call is refused before it is queued, so it stops nothing.
pub fn misuse(rig: &Rig<'_>) -> Outcome {
    let (pe, [me, next, _]) = with_neighbours(rig);
    let (short, long) = (pe.alloc_zeroed::<f32>(4)?, holding(pe, &[1_f32; 7])?);
    let (signal, world) = (pe.alloc_zeroed::<u64>(1)?, pe.team_world());
    let queue = Queue::new(rig)?;
    let on = queue.on();
    let too_short = [
        on.put(&short, &long, next),
        on.get(&long, &short, next),
        on.put_strided(&short, 2, &long, 1, 3, next),
        on.get_strided(&long, usize::MAX, &short, 1, 3, next),
        on.put_signal(&long, &short, signal.at(1), SignalOp::Set, 1, next),
        on.fetch_add(long.slice(..0)?, short.at(0), 1.0, next),
        on.wait_until(short.at(4), Compare::Eq, 0.0),
        on.fcollect(&world, &short, &long),
        on.reduce(&world, &short, &long, Reduction::Sum),
    ];
    let invalid = [
        on.put(long.slice(1..)?, long.slice(..6)?, me),
        on.put_strided(&short, 0, &long, 1, 3, next),
        on.alltoall(&world, &long, &long),
        on.reduce(&world, &long, &long, Reduction::Xor),
        on.broadcast(&world, long.slice(1..)?, long.slice(..6)?, 0),
    ];
    let bad_pe = [on.put(&long, &short, pe.size()), on.add(short.at(0), 1.0, 1 << 32)];
    ensure_refused(too_short, invalid, bad_pe)?;
    ensure(on.broadcast(&world, &long, &short, pe.size()).is_err(), "a bad root is refused")?;
    on.barrier(&world)?;
    queue.finish()?;
    expect(pe, &short, [0.0; 4]).and(expect(pe, &long, [1.0; 7]))
}

/// The job has a short deadline, and one PE.
pub fn timeout(rig: &Rig<'_>) -> Outcome {
    let pe = rig.job.context();
    let (words, queue) = (pe.alloc_zeroed::<u64>(2)?, Queue::new(rig)?);
    queue.on().wait_until(words.at(0), Compare::Eq, 1)?;
    queue.synchronize()?;
    let named = matches!(
        cause(rig.device.quiet()),
        Some(CoreError::Timeout { awaited: Awaited::Variable { offset }, .. }) if offset == words.offset()
    );
    ensure(named, "the host names the variable")
}

/// Beside a network, even an atomic or a signal-add on this PE's own heap is the network's.
pub fn network_atomics(rig: &Rig<'_>) -> Outcome {
    let (pe, [me, next, _]) = with_neighbours(rig);
    let (words, executed) =
        (pe.alloc_zeroed::<u64>(2)?, || *farput_test_support::mixed::ATOMICS.lock().unwrap());
    let (before, queue) = (executed(), Queue::new(rig)?);
    for peer in [me, next] {
        queue.on().add(words.at(0), 1, peer)?;
        queue.on().signal(words.at(1), SignalOp::Add, 1, peer)?;
    }
    queue.finish().and(expect(pe, &words, [2, 2]))?;
    ensure(executed() - before == 4 * pe.size(), "the network executed each")
}
