//! Results, against a model on the host.

use std::ops::Range;

use farput::gpu::Buffer;
use farput::{CommunicatorOnStream, GpuArray, Number, Reduction, bf16, f16};

use super::Member;
use crate::arrays::holding;
use crate::form::Rig;
use crate::streams::queue::Queue;
use crate::{Outcome, ensure};

/// The initial value of the member `rank` at index `at`. Sums of these depend on the order of their
/// terms, and on how often they are rounded.
fn value(rank: usize, at: usize) -> bf16 {
    let noise = ((at + 7919 * rank) as u32).wrapping_mul(0x9e37_79b9) >> 16;
    bf16::from_bits((noise & 0x8fff | 0x3000) as u16)
}

/// Where a case's arrays are.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Memory {
    Ordinary,
    Symmetric,
    /// On the heap, except on the last member.
    Both,
}

/// Arrays that lie one after another in one allocation, and what that should hold in the end.
struct ArrayPlan<'a> {
    on: CommunicatorOnStream<'a>,
    memory: GpuArray<'a, bf16>,
    want: &'a mut [bf16],
    /// How far each array is from a multiple of 16 bytes, and where the next may begin.
    skew: usize,
    next: usize,
    rank: usize,
    size: usize,
}

impl<'a> ArrayPlan<'a> {
    /// A new array. All members call it with the same `room`, so it has one place on all.
    fn array(&mut self, len: usize, room: usize) -> Range<usize> {
        let start = self.next.next_multiple_of(8) + self.skew;
        self.next = start + room + 1;
        start..start + len
    }

    fn at(&self, array: &Range<usize>) -> farput::Result<GpuArray<'a, bf16>> {
        self.memory.slice(array.clone())
    }

    fn expect(&mut self, to: &Range<usize>, element: impl Fn(usize) -> bf16) {
        self.want[to.clone()].iter_mut().enumerate().for_each(|(nth, want)| *want = element(nth));
    }

    /// A source of `from_len` and a destination of `to_len`. In place, the shorter is this member's
    /// block of the longer.
    fn pair(&mut self, from_len: usize, to_len: usize, in_place: bool) -> [Range<usize>; 2] {
        let (short, long) = (from_len.min(to_len), from_len.max(to_len));
        if !in_place {
            return [from_len, to_len].map(|len| self.array(len, len));
        }
        let whole = self.array(long, long);
        let start = whole.start + if short < long { self.rank * short } else { 0 };
        [from_len, to_len].map(|len| if len == long { whole.clone() } else { start..start + len })
    }

    /// Queues every collective, on arrays of about `len`.
    fn everything(&mut self, len: usize, in_place: bool) -> farput::Result<()> {
        let Self { on, rank, size, .. } = *self;
        let (each, root) = (len.div_ceil(size), len % size);
        let sum = |at: usize| bf16::from_f32((0..size).map(|rank| value(rank, at).to_f32()).sum());

        let [from, to] = self.pair(len, len, in_place);
        on.all_reduce(self.at(&to)?, self.at(&from)?, Reduction::Sum)?;
        self.expect(&to, |nth| sum(from.start + nth));

        let [from, to] = self.pair(len, len, in_place);
        on.reduce(self.at(&to)?, self.at(&from)?, Reduction::Sum, root)?;
        if rank == root {
            self.expect(&to, |nth| sum(from.start + nth));
        }

        let [from, to] = self.pair(each * size, each, in_place);
        on.reduce_scatter(self.at(&to)?, self.at(&from)?, Reduction::Sum)?;
        self.expect(&to, |nth| sum(from.start + rank * each + nth));

        let [from, to] = self.pair(each, each * size, in_place);
        on.all_gather(self.at(&to)?, self.at(&from)?)?;
        let source = |nth: usize| if in_place { to.start + nth } else { from.start + nth % each };
        self.expect(&to, |nth| value(nth / each, source(nth)));

        let [from, to] = self.pair(len, len, in_place);
        on.broadcast(self.at(&to)?, self.at(&from)?, root)?;
        self.expect(&to, |nth| value(root, from.start + nth));

        // Only two members take part, so their count of calls runs ahead of the others'.
        let array = self.array(len, len);
        if size > 1 && rank == 0 {
            on.send(self.at(&array)?, size - 1)?;
        } else if size > 1 && rank == size - 1 {
            on.receive(self.at(&array)?, 0)?;
            self.expect(&array, |nth| value(0, array.start + nth));
        }

        let [from, to] = self.pair(each * size, each * size, in_place);
        on.all_to_all(self.at(&to)?, self.at(&from)?)?;
        self.expect(&to, |nth| value(nth / each, from.start + rank * each + nth % each));

        on.barrier()?;

        // Each member sends a different length round the ring.
        let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
        let (from, to) = (self.array(len / (rank + 1), len), self.array(len / (previous + 1), len));
        on.send_receive(self.at(&from)?, next, self.at(&to)?, previous)?;
        self.expect(&to, |nth| value(previous, from.start + nth));

        let count = |sender: usize, receiver: usize| each * ((sender + 2 * receiver) % 3) / 2;
        let sent: Vec<usize> = (0..size).map(|other| count(rank, other)).collect();
        let received: Vec<usize> = (0..size).map(|other| count(other, rank)).collect();
        let [from, to] =
            [&sent, &received].map(|counts| self.array(counts.iter().sum(), each * size));
        on.all_to_all_uneven(self.at(&to)?, &received, self.at(&from)?, &sent)?;
        let mut start = to.start;
        for (sender, &len) in received.iter().enumerate() {
            let skipped: usize = (0..rank).map(|other| count(sender, other)).sum();
            self.expect(&(start..start + len), |nth| value(sender, from.start + skipped + nth));
            start += len;
        }
        Ok(())
    }
}

/// Runs every collective, and compares all of the memory, so that a stray write shows too.
fn everything(
    member: &Member<'_>,
    len: usize,
    skew: usize,
    in_place: bool,
    place: Memory,
) -> Outcome {
    let (rank, size) = (member.communicator.rank(), member.communicator.size());
    let pe = member.rig.job.context();
    let mut want: Vec<bf16> = (0..17 * (len + size + 16)).map(|at| value(rank, at)).collect();
    let buffer = Buffer::from_slice(&member.rig.platform, &want)?;
    let array = (place != Memory::Ordinary).then(|| holding(pe, &want)).transpose()?;
    let on_heap = array.as_ref().filter(|_| place == Memory::Symmetric || rank + 1 < size);
    let memory = on_heap.map_or((&buffer).into(), GpuArray::from);
    let plan = ArrayPlan { on: member.on(), memory, want: &mut want, skew, next: 0, rank, size };
    let case = format!("{len} elements, skewed by {skew}, in place: {in_place}, {place:?}");
    member
        .run(|_| { plan }.everything(len, in_place))
        .map_err(|error| format!("{error} ({case})"))?;
    let mut got = buffer.to_vec()?;
    on_heap.map_or(Ok(()), |array| pe.read(&mut got, array))?;
    let wrong = got.iter().zip(&want).position(|(got, want)| got.to_bits() != want.to_bits());
    ensure(wrong.is_none(), &format!("element {wrong:?} is right on rank {rank} ({case})"))?;
    member.meet()
}

/// Lengths that take each algorithm, aligned and not, in place and not, on the heap and not.
pub fn calls(rig: &Rig<'_>) -> Outcome {
    let world = rig.job.context().team_world();
    let member = Member::new(rig, &world)?;
    let large = if rig.form.is_gpu() { 700_001 } else { 70_001 };
    for (nth, len) in [0, 1, 1000, 4099, large / 4, large].into_iter().enumerate() {
        everything(&member, len, nth % 2 * 3, nth % 3 == 0, Memory::Ordinary)?;
    }
    if rig.form.is_gpu() {
        everything(&member, 1 << 17, 0, true, Memory::Ordinary)?;
        everything(&member, large, 0, true, Memory::Ordinary)?;
    }
    if rig.job.context().world().heap().region.host.is_none() {
        everything(&member, large, 0, world.size() == 3, Memory::Symmetric)?;
        if world.size() < 4 {
            everything(&member, 2 * large, world.size() % 2, world.size() != 3, Memory::Symmetric)?;
            everything(&member, large, 0, false, Memory::Both)?;
        }
    }
    Ok(member.communicator.close()?)
}

/// On CPU threads a member's blocks run one after another, last first. A GPU is given one block.
pub fn one_block_at_a_time(rig: &Rig<'_>) -> Outcome {
    let (world, is_gpu) = (rig.job.context().team_world(), rig.form.is_gpu());
    let member =
        Member::with(rig, &world, |options| options.blocks = Some(if is_gpu { 1 } else { 3 }))?;
    ensure(member.communicator.blocks() == if is_gpu { 1 } else { 3 }, "the budget holds")?;
    member.queue.run_blocks_in_turn();
    everything(&member, 3001, 0, false, Memory::Ordinary)?;
    let has_heap = rig.job.context().world().heap().region.host.is_none();
    everything(
        &member,
        24_000,
        0,
        true,
        if has_heap { Memory::Symmetric } else { Memory::Ordinary },
    )
}

/// All PEs begin to use a new stream at the same instant. If the driver then gave two streams one
/// hardware queue, one PE's second barrier would block another's first.
pub fn first_launches(rig: &Rig<'_>) -> Outcome {
    let world = rig.job.context().team_world();
    let mut member = Member::new(rig, &world)?;
    for _ in 0..200 {
        member.queue = Queue::bare(rig)?;
        member.run(|on| (0..4).try_for_each(|_| on.barrier()))?;
    }
    Ok(())
}

/// PEs 3, 0 and 1 form one group, in that order, and PEs 2 and 4 another.
pub fn any_set(rig: &Rig<'_>) -> Outcome {
    let world = rig.job.context().team_world();
    let ranks = if [2, 4].contains(&world.rank()) { vec![2, 4] } else { vec![3, 0, 1] };
    let member = Member::with(rig, &world, |options| options.ranks = Some(ranks.clone()))?;
    ensure(ranks[member.communicator.rank()] == world.rank(), "the list gives the ranks")?;
    everything(&member, 500, 1, false, Memory::Ordinary)?;
    everything(&member, 30_000, 0, true, Memory::Ordinary)?;
    Ok(member.communicator.close()?)
}

/// Each replay multiplies a small array and a large one by the number of members, so one that is
/// lost or early shows.
pub fn graph(rig: &Rig<'_>) -> Outcome {
    const TIMES: u32 = 9;
    let world = rig.job.context().team_world();
    let member = Member::new(rig, &world)?;
    let lens = [33_u64, if rig.form.is_gpu() { 400_000 } else { 16_000 }];
    let [small, large] = lens.map(|len| Buffer::from_slice(&rig.platform, &Vec::from_iter(0..len)));
    let arrays = [small?, large?];
    member.meet()?;
    member.queue.replay(TIMES as usize, || {
        Ok(arrays
            .iter()
            .try_for_each(|array| member.on().all_reduce(array, array, Reduction::Sum))?)
    })?;
    member.communicator.check()?;
    let factor = (world.size() as u64).pow(TIMES);
    for (array, len) in arrays.iter().zip(lens) {
        ensure(
            array.to_vec()?.into_iter().eq((0..len).map(|at| at * factor)),
            "each replay counts",
        )?;
    }
    member.meet()
}

/// Each type with each operator, small and large, gives the bits that the host's reductions give.
pub fn types(rig: &Rig<'_>) -> Outcome {
    use Reduction::{And, Max, Min, Or, Product, Sum, Xor};
    const LENS: &[u64] = &[37, 3001];
    let world = rig.job.context().team_world();
    let member = Member::with(rig, &world, |options| options.workspace_bytes = 256 << 10)?;
    macro_rules! integers {
        ($($type:ty),*) => {$(
            like_the_hosts(&member, LENS, &[Sum, Product, Min, Max, And, Or, Xor], |bits| bits as $type)?;
        )*};
    }
    integers!(u8, u16, u32, u64, i8, i16, i32, i64);
    let floats = [Sum, Product, Min, Max];
    like_the_hosts(&member, LENS, &floats, real)?;
    like_the_hosts(&member, LENS, &floats, |bits| f64::from(real(bits)) / 3.0)?;
    like_the_hosts(&member, LENS, &floats, |bits| f16::from_f32(real(bits)))?;
    like_the_hosts(&member, LENS, &floats, |bits| bf16::from_f32(real(bits)))?;
    like_the_hosts(
        &member,
        LENS,
        &[Min, Max],
        |bits| if bits % 3 == 0 { f32::NAN } else { real(bits) },
    )
}

/// Large sums of floats among 2, 4 and 8 members have loops of their own.
pub fn sums(rig: &Rig<'_>) -> Outcome {
    let (world, sum) = (rig.job.context().team_world(), [Reduction::Sum]);
    let member = Member::with(rig, &world, |options| options.workspace_bytes = 256 << 10)?;
    like_the_hosts(&member, &[20_008], &sum, real)?;
    like_the_hosts(&member, &[20_008], &sum, |bits| f16::from_f32(real(bits)))?;
    like_the_hosts(&member, &[20_008], &sum, |bits| bf16::from_f32(real(bits)))
}

fn real(bits: u64) -> f32 {
    f32::from(bits as i16) / 777.0
}

fn like_the_hosts<T: Number>(
    member: &Member<'_>,
    lens: &[u64],
    operators: &[Reduction],
    from: impl Fn(u64) -> T,
) -> Outcome {
    let pe = member.rig.job.context();
    let noise = |at: u64| {
        let bits = (at + 1 + 5000 * pe.pe() as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        bits ^ bits >> 31
    };
    for &len in lens {
        let mut want: Vec<T> = (0..len).map(noise).map(&from).collect();
        let (source, hosts) = (holding(pe, &want)?, pe.alloc::<T>(want.len())?);
        let (input, output) = (
            Buffer::from_slice(&member.rig.platform, &want)?,
            Buffer::<T>::zeroed(&member.rig.platform, want.len())?,
        );
        for &operator in operators {
            pe.reduce(&pe.team_world(), &hosts, &source, operator)?;
            pe.read(&mut want, &hosts)?;
            member.run(|on| on.all_reduce(&output, &input, operator))?;
            let same =
                bytemuck::cast_slice::<T, u8>(&output.to_vec()?) == bytemuck::cast_slice(&want);
            ensure(
                same,
                &format!("{operator:?} of {len} {} is right", std::any::type_name::<T>()),
            )?;
        }
        member.meet()?;
    }
    Ok(())
}

/// One value needs escaping in a packet. It must arrive, and must not disturb later calls that
/// reuse the packet's slot.
pub fn escapes(rig: &Rig<'_>) -> Outcome {
    let mask = packet_mask();
    let world = rig.job.context().team_world();
    let member = Member::new(rig, &world)?;
    for round in 0..6 {
        let word = |rank: usize, at: usize| {
            if (at >> (round % 3) ^ rank) & 1 == 0 { mask } else { round }
        };
        let own: Vec<u64> = (0..9).map(|at| word(world.rank(), at)).collect();
        let (from, to) =
            (Buffer::from_slice(&rig.platform, &own)?, Buffer::<u64>::zeroed(&rig.platform, 27)?);
        member.run(|on| on.all_gather(&to, &from))?;
        ensure(
            to.to_vec()?.into_iter().eq((0..27).map(|at| word(at / 9, at % 9))),
            "every word arrives",
        )?;
        member.meet()?;
    }
    Ok(())
}

/// The word that packets are xored with, from the header that the kernels were built with.
fn packet_mask() -> u64 {
    let after = |(_, text): &(&str, &'static str)| Some(text.split_once("u64 PACKET_MASK = ")?.1);
    let text = farput::gpu::HEADERS.iter().find_map(after).expect("layout.hpp defines it");
    text.split('U').next().and_then(|digits| digits.parse().ok()).expect("it is a number")
}
