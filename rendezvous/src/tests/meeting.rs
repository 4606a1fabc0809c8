//! Meetings that go wrong, and callers that do not belong.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::time::Duration;

use farput_core::PeerState;

use super::{LONG, at_once, config};
use crate::card::Listeners;
use crate::connect::{Met, connect};
use crate::deadline::Deadline;
use crate::place::{Place, Root};
use crate::roster::Roster;
use crate::wire::frame::{Frame, Guest};
use crate::wire::{self, Key};
use crate::{Joiner, Result, UniqueId, meeting};

/// Joins, passes a barrier and leaves.
fn attend(rank: usize, size: usize, limit: Duration, place: Place) -> Result<()> {
    let config = config(limit);
    let joiner = Joiner::new(rank, size, &config)?;
    let mut member = joiner.meet(&place)?;
    let passed = member.bootstrap.all_gather(&[], &mut []);
    member.liveness.leave(farput_core::PeerState::Finished);
    Ok(passed?)
}

fn local(id: UniqueId) -> Place {
    id.place(&config(LONG)).unwrap()
}

/// A job that meets over TCP, on a loopback address of its own.
#[derive(Clone)]
struct Networked {
    secret: [u8; 32],
    ip: Ipv4Addr,
    ports: Vec<u16>,
}

impl Networked {
    fn new() -> Self {
        let secret: [u8; 32] = wire::random().unwrap();
        let ip = Ipv4Addr::new(127, secret[0] | 1, secret[1], secret[2] & 127 | 1);
        Self { secret, ip, ports: vec![Root::ports_for(&secret)[0]] }
    }

    fn place(&self, is_here: bool) -> Place {
        let (ip, ports) = (self.ip.into(), self.ports.clone());
        let root = Root { addresses: vec![ip], ports, is_here, listen_at: Some(ip) };
        Place { key: Key::new(&self.secret, true), root: Some(root), overseen: None }
    }

    fn call(&self) -> TcpStream {
        loop {
            match TcpStream::connect((self.ip, self.ports[0])) {
                Ok(stream) => return stream,
                Err(_) => std::thread::sleep(Duration::from_millis(1)),
            }
        }
    }

    /// Runs `meanwhile` while PE 0 hosts, and then has PE 1 complete the job.
    fn survives<T>(&self, meanwhile: impl FnOnce() -> T) {
        std::thread::scope(|scope| {
            let host = scope.spawn(|| attend(0, 2, LONG, self.place(true)));
            let _kept = meanwhile();
            attend(1, 2, LONG, self.place(false)).unwrap();
            host.join().unwrap().unwrap();
        });
    }
}

#[test]
fn every_pe_names_the_ranks_that_never_arrive() {
    let id = UniqueId::local().unwrap();
    // The deadlines differ, so that in some runs a guest's passes first, and in others the host's.
    let limit = |rank| Duration::from_secs(if rank == 1 { 2 } else { 60 });
    for outcome in at_once(vec![1, 2, 6], |rank| attend(rank, 7, limit(rank), local(id))) {
        let message = outcome.unwrap_err().to_string();
        assert!(message.starts_with("PEs 0, 3-5 did not arrive within 2s"), "{message}");
    }
}

#[test]
fn a_root_machine_that_never_answers_is_named() {
    let job = Networked::new();
    let outcome = attend(1, 2, Duration::from_millis(50), job.place(false));
    let message = outcome.unwrap_err().to_string();
    assert!(message.contains(&format!("{}:{}", job.ip, job.ports[0])), "{message}");
}

#[test]
fn pes_that_differ_in_the_size_of_the_job_all_say_so() {
    let id = UniqueId::local().unwrap();
    for outcome in at_once(vec![(0, 2), (1, 3)], |(pe, size)| attend(pe, size, LONG, local(id))) {
        assert!(outcome.unwrap_err().to_string().ends_with("PE 0 has 2 and PE 1 has 3"));
    }
}

/// Attends the meeting as what `change` makes of a guest, and goes no further.
fn only_meet(rank: usize, size: usize, place: &Place, change: impl Fn(&mut Guest)) -> Result<()> {
    let listeners = Listeners::open()?;
    let mut me = listeners.card.as_guest(rank, size);
    change(&mut me);
    meeting::attend(place, me, &Deadline::after(LONG)).map(drop)
}

#[test]
fn pes_of_different_versions_all_name_both() {
    let job = Networked::new();
    let newer = |me: &mut Guest| {
        if me.rank == 2 {
            (me.version, me.card) = ("99.1.0".into(), b"another layout".into());
        }
    };
    for outcome in at_once(vec![0, 1, 2], |rank| only_meet(rank, 3, &job.place(rank == 0), newer)) {
        let message = outcome.unwrap_err().to_string();
        let both = format!("PE 0 has {} and PE 2 has 99.1.0", env!("CARGO_PKG_VERSION"));
        assert!(message.contains("version") && message.ends_with(&both), "{message}");
    }
}

#[test]
fn guests_of_two_hosts_meet_and_name_the_same_missing_rank() {
    let job = Networked::new();
    at_once((0..6).collect(), |rank| attend(rank, 6, LONG, job.place(rank % 2 == 0)).unwrap());
    let limit = |rank| if rank == 5 { Duration::from_secs(3) } else { LONG };
    for outcome in at_once(vec![0, 1, 3, 4, 5], |pe| attend(pe, 6, limit(pe), job.place(pe < 2))) {
        let message = outcome.unwrap_err().to_string();
        assert!(message.starts_with("PE 2 did not arrive within 3s"), "{message}");
    }
}

#[test]
fn a_pe_that_dies_between_meeting_and_connecting_is_named() {
    for victim in 0..3 {
        let id = UniqueId::local().unwrap();
        at_once(vec![0, 1, 2], |rank| {
            if rank == victim {
                return only_meet(rank, 3, &local(id), |_| ()).unwrap();
            }
            let error = attend(rank, 3, LONG, local(id)).unwrap_err();
            assert_eq!(
                error.to_string(),
                farput_core::Error::PeerFailed { pe: victim }.to_string()
            );
        });
    }
}

#[test]
fn a_host_that_dies_while_it_hands_out_the_roster_is_blamed_first() {
    // PE 2 hosted and died. PE 1 got no roster, and so has left too.
    let [listeners, left, host] = [(); 3].map(|()| Listeners::open().unwrap());
    let guests =
        [(0, &listeners), (1, &left), (2, &host)].map(|(pe, own)| own.card.as_guest(pe, 3));
    drop((left, host));
    let (roster, key) = (Roster::new(&guests, [0; 32]).unwrap(), Key::new(b"", true));
    let met = Met { rank: 0, roster, key, listeners, host: 2, overseen: None };
    let mut member = connect(met, &config(LONG), &Deadline::after(LONG)).unwrap();
    let outcome = member.bootstrap.all_gather(&[], &mut []);
    member.liveness.leave(PeerState::Finished);
    assert_eq!(outcome, Err(farput_core::Error::PeerFailed { pe: 2 }));
}

#[test]
fn a_second_pe_of_one_rank_is_turned_away_and_the_job_goes_on() {
    let job = Networked::new();
    job.survives(|| {
        let message = attend(0, 2, LONG, job.place(false)).unwrap_err().to_string();
        assert!(message.contains("already has a PE 0"), "{message}");
    });
}

#[test]
fn a_pe_with_another_secret_is_told_so_and_does_not_join() {
    let job = Networked::new();
    job.survives(|| {
        let other = Networked { secret: [7; 32], ..job.clone() };
        let message = attend(1, 2, LONG, other.place(false)).unwrap_err().to_string();
        assert!(message.contains("another FARPUT_SECRET"), "{message}");
    });
}

#[test]
fn silent_and_stray_callers_neither_join_nor_hold_up_the_job() {
    let job = Networked::new();
    let hello = Frame::Hello { rank: 1, nonce: [0; 16], proof: [0; 32], body: vec![] }.encode();
    job.survives(|| {
        for said in [&b"GET / HTTP/1.0\r\n\r\n"[..], &[255; 4], &Frame::parts_of(&[1]), &hello] {
            let mut stray = job.call();
            stray.write_all(said).unwrap();
            // It returns when the host hangs up.
            let _ = stray.read_to_end(&mut Vec::new());
        }
        let mut half = job.call();
        half.write_all(&hello[..9]).unwrap();
        (half, (0..200).map(|_| job.call()).collect::<Vec<_>>())
    });
}

#[test]
fn a_listener_that_lacks_the_secret_is_not_joined() {
    let job = Networked::new();
    let listener = TcpListener::bind((job.ip, job.ports[0])).unwrap();
    std::thread::scope(|scope| {
        let guest = scope.spawn(|| attend(1, 2, LONG, job.place(false)));
        let (mut stream, _) = listener.accept().unwrap();
        let frames = [Frame::Challenge([0; 16]), Frame::Welcome { rank: 0, proof: [0; 32] }];
        stream.write_all(&frames.map(|frame| frame.encode()).concat()).unwrap();
        let message = guest.join().unwrap().unwrap_err().to_string();
        assert!(message.contains("another FARPUT_SECRET"), "{message}");
    });
}

#[test]
fn a_port_that_another_program_holds_is_passed_over() {
    let mut job = Networked::new();
    job.ports.push(job.ports[0] + 1);
    let _holder = TcpListener::bind((job.ip, job.ports[0])).unwrap();
    job.survives(|| ());
}

#[test]
fn jobs_side_by_side_never_meet_even_on_the_same_ports() {
    let mut one = Networked::new();
    one.ports.push(one.ports[0] + 1);
    let other = Networked { secret: wire::random().unwrap(), ..one.clone() };
    // Were they to meet, their sizes would disagree.
    let pes = vec![(&one, 0, 2), (&other, 0, 3), (&one, 1, 2), (&other, 1, 3), (&other, 2, 3)];
    at_once(pes, |(job, rank, size)| attend(rank, size, LONG, job.place(rank == 0)).unwrap());
}

#[test]
fn a_damaged_unique_id_is_refused_and_a_retyped_one_is_not() {
    let id = UniqueId::local().unwrap();
    let mut bytes = id.to_bytes();
    assert!(UniqueId::from_bytes(&bytes[1..]).is_err());
    bytes[20] ^= 1;
    assert!(UniqueId::from_bytes(&bytes).is_err());
    let text = id.to_string().to_uppercase();
    assert_eq!(format!(" {}\r\n{}\n", &text[..76], &text[76..]).parse::<UniqueId>().unwrap(), id);
}
