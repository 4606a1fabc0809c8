//! What the transport must get right beyond the conformance suite.

use std::sync::atomic::{AtomicU64, Ordering::Acquire};
use std::thread;

use farput::farput_core::Region;
use farput::{Compare, ContextOptions, CoreError, Job, SignalOp};

use crate::launch::{Launch, builder};

/// Each PE sends its number to the next, which checks it.
pub fn pass_around(job: &Job) {
    let pe = job.context();
    let inbox = pe.alloc_zeroed::<u64>(1).unwrap();
    pe.p(inbox.at(0), 1 + pe.pe() as u64, (pe.pe() + 1) % pe.size()).unwrap();
    let got = pe.wait_until(inbox.at(0), Compare::Ne, 0).unwrap();
    assert_eq!(got as usize, 1 + (pe.pe() + pe.size() - 1) % pe.size());
    pe.free(inbox).unwrap();
}

#[test]
fn one_pe_needs_no_window() {
    Launch::of(1).run(|| {
        let job = builder().start().unwrap();
        pass_around(&job);
        let (pe, team) = (job.context(), job.context().team_world());
        let segment = job.add_segment(&team, 4096).unwrap();
        let word = segment.as_slice::<u64>().at(0);
        assert_eq!((pe.compare_swap(word, 0, 7, 0), pe.fetch(word, 0)), (Ok(0), Ok(7)));
        segment.remove().unwrap();
    });
}

#[test]
fn own_atomics_lose_nothing_beside_remote_ones() {
    const ROUNDS: u64 = 100;
    Launch::of(3).run(|| {
        for shared_memory in [false, true] {
            let job = builder().shared_memory(shared_memory).start().unwrap();
            let pe = job.context();
            let (wide, narrow) =
                (pe.alloc_zeroed::<u64>(1).unwrap(), pe.alloc_zeroed::<u32>(2).unwrap());
            let (wide, narrow) = (wide.at(0), narrow.at(1));
            // PE 0 goes on for as long as the others do, so that its own atomics meet theirs.
            let mut rounds = 0;
            let done = pe.alloc_zeroed::<u64>(1).unwrap();
            while rounds < ROUNDS || (pe.pe() == 0 && pe.fetch(done.at(0), 0).unwrap() < 2) {
                let mut guess = pe.fetch_add(wide, 1, 0).unwrap();
                while let Some(found) = Some(pe.compare_swap(wide, guess, guess + 1, 0).unwrap())
                    .filter(|&f| f != guess)
                {
                    guess = found;
                }
                pe.add(narrow, 1, 0).unwrap();
                rounds += 1;
                thread::yield_now();
            }
            pe.inc(done.at(0), 0).unwrap();
            pe.barrier_all().unwrap();
            if pe.pe() == 0 {
                assert_eq!(pe.fetch(wide, 0).unwrap(), 2 * (rounds + 2 * ROUNDS));
                assert_eq!(u64::from(pe.fetch(narrow, 0).unwrap()), rounds + 2 * ROUNDS);
            }
        }
    });
}

#[test]
fn a_pe_that_computes_still_serves_its_peers() {
    Launch::of(2).run(|| {
        let job = builder().start().unwrap();
        let pe = job.context();
        let words = pe.alloc_zeroed::<u64>(2).unwrap();
        if pe.pe() == 0 {
            (0..20).for_each(|i| assert_eq!(pe.fetch_add(words.at(0), 1, 1), Ok(i)));
            // No quiet follows, so the sender's own progress must push this out as well.
            pe.p(words.at(1), 1, 1).unwrap();
        }
        let own = pe.address(&words, pe.pe()).unwrap().unwrap();
        // SAFETY: an aligned word of this PE's heap.
        let flag = unsafe { AtomicU64::from_ptr(own.as_ptr().add(1)) };
        while flag.load(Acquire) == 0 {
            thread::yield_now();
        }
        if pe.pe() == 1 {
            pe.p(words.at(1), 1, 0).unwrap();
        }
    });
}

#[test]
fn a_signal_follows_its_data_on_every_route() {
    Launch::of(4).run(|| {
        let job = builder().shared_memory(true).start().unwrap();
        let pe = job.context();
        let (me, size, len) = (pe.pe(), pe.size(), 5000);
        let data = pe.alloc_zeroed::<u32>(size * len).unwrap();
        let signals = pe.alloc_zeroed::<u64>(size).unwrap();
        let block = |of: usize| data.slice(of * len..(of + 1) * len).unwrap();
        let mut seen = vec![0; len];
        for round in 1..=10 {
            for to in 0..size {
                let sent = vec![round * 100 + me as u32; len];
                pe.put_signal(block(me), &sent, signals.at(me), SignalOp::Add, 1, to).unwrap();
            }
            for from in 0..size {
                pe.wait_until(signals.at(from), Compare::Eq, round.into()).unwrap();
                pe.read(&mut seen, block(from)).unwrap();
                assert!(seen.iter().all(|&value| value == round * 100 + from as u32));
            }
            pe.barrier_all().unwrap();
        }
        // Shared memory reaches exactly the PEs of this machine.
        let mapped = (0..size).filter(|&peer| pe.address(&data, peer).unwrap().is_some()).count();
        let local = ["OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"].map(std::env::var);
        assert_eq!(local.into_iter().flatten().next(), Some(mapped.to_string()));
    });
}

#[test]
fn gets_from_several_pes_are_in_flight_at_once() {
    Launch::of(3).like_a_network().run(|| {
        let job = builder().start().unwrap();
        let pe = job.context();
        let word = pe.alloc::<usize>(1).unwrap();
        pe.write(&word, &[10 + pe.pe()]).unwrap();
        pe.barrier_all().unwrap();
        let mut seen = [0; 3];
        pe.batch(|batch| {
            seen.chunks_mut(1).enumerate().try_for_each(|(from, into)| batch.get(into, &word, from))
        })
        .unwrap();
        assert_eq!(seen, [10, 11, 12]);
    });
}

#[test]
fn a_stream_of_small_puts_outlasts_the_staging_memory() {
    Launch::of(2).run(|| {
        let job = builder().start().unwrap();
        let pe = job.context();
        let (count, len) = (3000, 999);
        let data = pe.alloc_zeroed::<u8>(count * len).unwrap();
        let mut source = vec![0; len];
        for nth in 0..count {
            source.fill(nth as u8);
            pe.put(data.slice(nth * len..).unwrap(), &source, 1 - pe.pe()).unwrap();
        }
        pe.barrier_all().unwrap();
        for nth in 0..count {
            pe.read(&mut source, data.slice(nth * len..).unwrap()).unwrap();
            assert_eq!(source, vec![nth as u8; len]);
        }
    });
}

#[test]
fn transfers_pass_two_gibibytes() {
    const LEN: usize = (2 << 30) + 4099;
    Launch::of(2).run(|| {
        let job = builder().heap_size(LEN + (1 << 20)).start().unwrap();
        let pe = job.context();
        let data = pe.alloc::<u8>(LEN).unwrap();
        // A prime stride, so that a piece in the wrong place shows.
        let marks = || (0..LEN).step_by(1_000_003).chain([LEN - 1]).zip((1..=250).cycle());
        let has_marks = || marks().all(|(at, mark)| pe.g(data.at(at), pe.pe()) == Ok(mark));
        if pe.pe() == 0 {
            marks().for_each(|(at, mark)| pe.p(data.at(at), mark, 0).unwrap());
            pe.put_from(&data, &data, 1).unwrap();
            marks().for_each(|(at, _)| pe.p(data.at(at), 0, 0).unwrap());
        }
        pe.barrier_all().unwrap();
        if pe.pe() == 0 {
            pe.get_into(&data, &data, 1).unwrap();
        }
        assert!(has_marks());
    });
}

#[test]
fn overlapping_teams_add_segments_from_threads() {
    Launch::of(3).run(|| {
        let job = builder().start().unwrap();
        let (pe, world) = (job.context(), job.context().team_world());
        let pairs = [(0, 1), (1, 1), (0, 2)];
        let teams =
            pairs.map(|(first, stride)| pe.split_strided(&world, first, stride, 2).unwrap());
        let use_segments = |team: &farput::Team<'_>| {
            let own = job.new_context(ContextOptions::default()).unwrap();
            let (own, other) = (own.context(), team.pe(1 - team.rank()).unwrap());
            for round in 1..=5 {
                let segment = job.add_segment(team, 1 << 16).unwrap();
                let words = segment.as_slice::<u64>();
                own.put(words.slice(1..).unwrap(), &[round; 8191], other).unwrap();
                own.fence().unwrap();
                assert_eq!(own.compare_swap(words.at(0), 0, round, other), Ok(0));
                own.wait_until(words.at(0), Compare::Eq, round).unwrap();
                assert_eq!(own.g(words.at(8191), own.pe()), Ok(round));
                own.quiet().unwrap();
                segment.remove().unwrap();
            }
        };
        thread::scope(|scope| {
            for team in teams.iter().flatten() {
                scope.spawn(|| use_segments(team));
            }
        });
        // Dropping the job any sooner would end the waits of a pair that is still at work.
        pe.barrier_all().unwrap();
    });
}

#[test]
fn gpu_memory_is_refused_by_a_library_that_cannot_reach_it() {
    Launch::of(2).run(|| {
        let job = builder().start().unwrap();
        let (pe, team) = (job.context(), job.context().team_world());
        // SAFETY: Debian's libraries have no GPU support, so the address is never used.
        let refused = unsafe { pe.add_segment(&team, Ok(Region::on_device(1 << 40, 4096))) };
        let error = refused.unwrap_err();
        assert!(matches!(error, CoreError::Unsupported { .. }), "{error}");
        assert!(error.to_string().contains("FARPUT_HEAP=host"), "{error}");
        pass_around(&job);
    });
}
