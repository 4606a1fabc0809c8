//! AQL's barriers and signals, with a real proxy and a network that delivers only when told to.

use farput_core::queue::Queues;
use farput_core::queue::aql::{
    AgentDispatch, Aql, Barrier, Header, KernelDispatch, Packet, PacketType, Scope, Signal,
};
use farput_core::{Action, Error, Proxy, Start, StaticAllocator};

use crate::rig::*;

type AqlRig<'a, 's> = Rig<'a, Aql<'s>>;

/// Each signal starts at 1.
fn with_signals(test: impl FnOnce(&mut AqlRig<'_, '_>, &[Signal; 4])) {
    let (mut memory, signals) = (vec![0; 32 << 10], [1; 4].map(Signal::new));
    let (allocator, setup) = (StaticAllocator::new(&mut memory), Setup::default());
    let queues = Queues::new(&allocator, setup.shape()).unwrap();
    setup.run_in(Aql::with_signals(&signals), &queues, &queues, |rig| test(rig, &signals));
}

fn submit(rig: &mut AqlRig<'_, '_>, packet: impl Into<Packet>) {
    assert_eq!(rig.producer.submit(packet), Ok(Start::Started));
}

/// Steps without letting the network deliver.
fn spin(rig: &mut AqlRig<'_, '_>) {
    for _ in 0..10 {
        rig.proxy.step().unwrap();
    }
}

fn header(kind: PacketType) -> Header {
    Header::new(kind, Scope::System, Scope::System)
}

fn barrier(kind: PacketType, [a, b, done]: [&Signal; 3]) -> Barrier {
    let (dep_signal, completion_signal) = ([0, a.handle(), 0, 0, b.handle()], done.handle());
    Barrier { header: header(kind), dep_signal, completion_signal, ..Barrier::default() }
}

#[test]
fn and_waits_for_all_its_signals_and_or_for_one() {
    for (kind, passes_at) in [(PacketType::BarrierAnd, 2), (PacketType::BarrierOr, 1)] {
        with_signals(|rig, [a, b, done, _]| {
            submit(rig, barrier(kind, [a, b, done]));
            rig.push(store(MAPPED, 0, 7));
            for met in 0..=2 {
                [b, a].iter().take(met).for_each(|signal| signal.store(0));
                spin(rig);
                let expected = if met >= passes_at { (0, 7) } else { (1, 0) };
                assert_eq!((done.load(), rig.word(MAPPED, 0)), expected, "{kind:?}, {met} met");
            }
        });
    }
}

#[test]
fn with_no_signals_and_passes_and_or_does_not() {
    with_signals(|rig, [and, or, ..]| {
        for (kind, done) in [(PacketType::BarrierAnd, and), (PacketType::BarrierOr, or)] {
            submit(rig, Barrier { dep_signal: [0; 5], ..barrier(kind, [done; 3]) });
        }
        spin(rig);
        assert_eq!([and.load(), or.load()], [0, 1]);
    });
}

#[test]
fn the_barrier_bit_waits_for_earlier_packets_to_arrive() {
    with_signals(|rig, _| {
        rig.push(store(FAR, 0, 1));
        rig.push(store(MAPPED, 0, 2));
        let held = AgentDispatch::of(&store(MAPPED, 1, 3));
        submit(rig, AgentDispatch { header: held.header.with_barrier(), ..held });
        rig.push(store(MAPPED, 2, 4));
        let words = |rig: &AqlRig<'_, '_>| {
            [(FAR, 0), (MAPPED, 0), (MAPPED, 1), (MAPPED, 2)].map(|(pe, nth)| rig.word(pe, nth))
        };
        spin(rig);
        assert_eq!(words(rig), [0, 2, 0, 0]);
        rig.settle().unwrap();
        assert_eq!(words(rig), [1, 2, 3, 4]);
    });
}

#[test]
fn a_signal_released_to_the_system_counts_arrivals() {
    with_signals(|rig, [done, ..]| {
        done.store(2);
        for pe in [FAR, MAPPED] {
            let (header, completion_signal) = (header(PacketType::AgentDispatch), done.handle());
            submit(
                rig,
                AgentDispatch { header, completion_signal, ..AgentDispatch::of(&add(pe, 0, 5)) },
            );
        }
        spin(rig);
        assert_eq!((done.load(), rig.word(FAR, 0), rig.word(MAPPED, 0)), (1, 0, 5));
        rig.settle().unwrap();
        assert_eq!((done.load(), rig.word(FAR, 0), rig.word(MAPPED, 0)), (0, 5, 5));
    });
}

#[test]
fn fetched_values_come_with_their_signals() {
    with_signals(|rig, _| {
        rig.push(store(MAPPED, 0, 40));
        let load = Action::Load { pe: MAPPED, offset: at(0), len: 8 };
        let tokens = [rig.ask(0, add(MAPPED, 0, 2)), rig.ask(1, load)];
        assert_eq!(tokens.map(|token| rig.answer(token)), [None; 2]);
        spin(rig);
        assert_eq!(tokens.map(|token| rig.answer(token)), [Some(Ok(40)), Some(Ok(42))]);
    });
}

#[test]
fn a_barrier_passes_on_a_failed_signal() {
    with_signals(|rig, [failed, pending, done, _]| {
        failed.store(-2);
        submit(rig, barrier(PacketType::BarrierAnd, [pending, failed, done]));
        spin(rig);
        assert_eq!(done.outcome(), Some(Err(Error::PeerFailed { pe: 0 })));
    });
}

#[test]
fn a_packet_that_the_proxy_cannot_run_stops_the_ring_and_touches_nothing() {
    let (good, stranger) = (AgentDispatch::of(&store(MAPPED, 0, 1)), Signal::new(1));
    let kernel =
        KernelDispatch { header: header(PacketType::KernelDispatch), ..Default::default() };
    let packets: [Packet; 3] = [
        AgentDispatch { completion_signal: stranger.handle(), ..good }.into(),
        AgentDispatch { function: 99, ..good }.into(),
        kernel.into(),
    ];
    for (nth, packet) in packets.into_iter().enumerate() {
        with_signals(|rig, _| {
            submit(rig, packet);
            let named = match rig.settle().unwrap_err() {
                Error::BadBuffer { address, .. } if address == stranger.handle() => 0,
                Error::BadOpcode { opcode: 99 } => 1,
                Error::Unsupported { .. } => 2,
                other => panic!("{other}"),
            };
            assert_eq!((named, rig.word(MAPPED, 0), stranger.load()), (nth, 0, 1));
        });
    }
}
