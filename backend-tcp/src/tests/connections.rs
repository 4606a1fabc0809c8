//! Transports on loopback, and callers that are not what they should be.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Acquire;
use std::time::{Duration, Instant};

use bytemuck::Zeroable;
use farput_core::{
    Bootstrap, Completion, Endpoint, Error, Operation, Peers, Region, Result, Segment, Start,
    Transfer, Transport,
};

use crate::card::Card;
use crate::handshake::{Challenge, Hello, Key};
use crate::listener::UNPROVEN_CALLERS;
use crate::{Options, Tcp};

const WORDS: usize = 1 << 17;
const DEADLINE: Duration = Duration::from_secs(50);

/// A bootstrap that has all the cards already.
struct Dealt<'a>(usize, &'a [Card]);

impl Bootstrap for Dealt<'_> {
    fn rank(&self) -> usize {
        self.0
    }

    fn size(&self) -> usize {
        self.1.len()
    }

    fn all_gather(&mut self, _: &[u8], all: &mut [u8]) -> Result<()> {
        all.copy_from_slice(bytemuck::cast_slice(self.1));
        Ok(())
    }
}

/// The transport is dropped before its memory.
struct Pe {
    tcp: Tcp,
    words: Box<[AtomicU64]>,
}

impl Pe {
    fn new(options: Options) -> Self {
        let words = (0..WORDS).map(|_| AtomicU64::new(0)).collect();
        Self { tcp: Tcp::new(options).unwrap(), words }
    }

    fn join(&self, pe: usize, cards: &[Card]) {
        let region = Region::on_host(NonNull::from(&*self.words).cast(), 8 * WORDS);
        // SAFETY: the words are atomics, and outlive the transport.
        unsafe { self.tcp.attach(&Segment::new(0, region), &mut Dealt(pe, cards)) }.unwrap();
    }

    /// A connection to it that has read the challenge.
    fn call(&self) -> (TcpStream, Challenge) {
        let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, self.tcp.card.port())).unwrap();
        stream.set_read_timeout(Some(DEADLINE)).unwrap();
        let mut challenge = Challenge::zeroed();
        stream.read_exact(bytemuck::bytes_of_mut(&mut challenge)).unwrap();
        (stream, challenge)
    }

    /// The same, once it has proved itself, and the proof that it gave.
    fn call_as_member(&self) -> (TcpStream, Hello) {
        let (mut stream, Challenge { nonce, .. }) = self.call();
        let (key, mut welcome) = (Key::new(&[0; 32], &self.tcp.card.token), [0; 32]);
        let hello = key.hello(&nonce, 0).unwrap();
        stream.write_all(bytemuck::bytes_of(&hello)).unwrap();
        stream.read_exact(&mut welcome).unwrap();
        assert!(key.is_welcome(&nonce, &hello, &welcome));
        (stream, hello)
    }
}

fn join<const N: usize>(pes: [Pe; N]) -> [Pe; N] {
    let cards = pes.each_ref().map(|pe| pe.tcp.card);
    pes.iter().enumerate().for_each(|(rank, pe)| pe.join(rank, &cards));
    pes
}

/// With these, the periodic check of links is too rare to make up for a missing poll.
fn patient() -> Options {
    Options { link_timeout: Duration::from_secs(3600), ..Options::default() }
}

fn pair() -> [Pe; 2] {
    join([(); 2].map(|()| Pe::new(patient())))
}

fn until(mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < DEADLINE, "it never happened");
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// Starts to store `value` in a word of PE 1, with `value` as the ticket.
fn store(endpoint: &mut impl Endpoint, word: usize, value: u64) -> Result<Start> {
    let transfer = Transfer::Store { value, len: 8 };
    // SAFETY: a store has no buffer.
    unsafe { endpoint.start(&Operation::new(1, 8 * word as u64, transfer, value)) }
}

fn quiet(endpoint: &mut impl Endpoint) -> Result<()> {
    let mut outcome = Ok(false);
    until(|| {
        outcome = endpoint.test(Peers::All, u64::MAX, Completion::Remote);
        outcome != Ok(false)
    });
    outcome.map(drop)
}

fn store_and_quiet(origin: &Pe, value: u64) -> Result<()> {
    let mut endpoint = origin.tcp.open()?;
    store(&mut endpoint, 0, value)?;
    quiet(&mut endpoint)
}

fn assert_is_hung_up_on(mut stream: TcpStream) {
    let outcome = stream.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
    assert!(matches!(outcome, Ok(_) | Err(std::io::ErrorKind::ConnectionReset)), "{outcome:?}");
}

#[test]
fn a_burst_arrives_with_no_further_call_by_either_pe() {
    let [origin, target] = pair();
    let mut endpoint = origin.tcp.open().unwrap();
    // The first burst waits for the connection, and the others for replies.
    for (first, count) in [(1, 10), (11, 10), (21, 5000)] {
        let values = first..first + count;
        values.for_each(|value| assert_eq!(store(&mut endpoint, 0, value), Ok(Start::Started)));
        until(|| target.words[0].load(Acquire) == first + count - 1);
    }
}

#[test]
fn an_operation_that_promises_no_more_sends_what_was_held_back_for_other_pes() {
    let [origin, target, _other] = join([(); 3].map(|()| Pe::new(patient())));
    let mut endpoint = origin.tcp.open().unwrap();
    store(&mut endpoint, 0, 1).unwrap();
    quiet(&mut endpoint).unwrap();
    for (pe, ticket, more) in [(1, 2, true), (0, 3, false), (1, 4, true), (2, 5, false)] {
        let mut operation =
            Operation::new(pe, 0, Transfer::Store { value: ticket, len: 8 }, ticket);
        operation.more = more;
        // SAFETY: a store has no buffer.
        unsafe { endpoint.start(&operation) }.unwrap();
        until(|| more || target.words[0].load(Acquire) == ticket - 1);
    }
}

#[test]
fn a_pe_that_stops_polling_is_served_again() {
    let [origin, target] = pair();
    let mut polled = target.tcp.open().unwrap();
    let mut endpoint = origin.tcp.open().unwrap();
    for value in 1..200 {
        store(&mut endpoint, 0, value).unwrap();
        while !endpoint.test(Peers::All, value, Completion::Remote).unwrap() {
            polled.progress().unwrap();
        }
    }
    store_and_quiet(&origin, 200).unwrap();
}

#[test]
fn strangers_reach_no_memory_and_hold_up_nobody() {
    let [origin, target] = pair();
    let a_store = [0x41_u64 | 8 << 24, 1].map(u64::to_le_bytes).concat();
    let (_member, overheard) = target.call_as_member();
    let (mut replayer, _) = target.call();
    replayer.write_all(&[bytemuck::bytes_of(&overheard), &a_store].concat()).unwrap();
    assert_is_hung_up_on(replayer);
    let (mut babbler, _) = target.call();
    babbler.write_all(&a_store.repeat(10)).unwrap();
    assert_is_hung_up_on(babbler);

    let mut silent: Vec<_> = (0..=UNPROVEN_CALLERS).map(|_| target.call().0).collect();
    assert_is_hung_up_on(silent.remove(0));
    store_and_quiet(&origin, 7).unwrap();
    assert_eq!([0, 1].map(|word| target.words[word].load(Acquire)), [7, 0]);
}

#[test]
fn a_slow_silent_or_malformed_member_holds_up_nobody() {
    let [origin, target] = pair();
    let words = |words: &[u64]| words.iter().flat_map(|w| w.to_le_bytes()).collect::<Vec<_>>();
    let [mut deaf, mut halting, mut malformed] = [(); 3].map(|()| target.call_as_member().0);
    deaf.write_all(&words(&[3, 1 << 20]).repeat(200)).unwrap();
    halting.write_all(&words(&[2 | 8 << 24, 4096, 5])).unwrap();
    malformed.write_all(&words(&[0xff, 0])).unwrap();
    assert_is_hung_up_on(malformed);
    until(|| target.words[1].load(Acquire) == 5);
    store_and_quiet(&origin, 7).unwrap();
    assert_eq!(target.words[0].load(Acquire), 7);
}

#[test]
fn a_pe_with_another_secret_cannot_be_reached() {
    let other = Options { secret: [1; 32], ..Options::default() };
    let [origin, target] = join([Options::default(), other].map(Pe::new));
    assert_eq!(store_and_quiet(&origin, 7), Err(Error::PeerFailed { pe: 1 }));
    assert_eq!(target.words[0].load(Acquire), 0);
}

#[test]
fn a_connection_opens_on_first_use_and_sends_no_request_to_an_impostor() {
    let (origin, impostor) =
        (Pe::new(Options::default()), TcpListener::bind("127.0.0.1:0").unwrap());
    let port = impostor.local_addr().unwrap().port();
    origin.join(0, &[origin.tcp.card, Card::new([1; 16], port, &[Ipv4Addr::LOCALHOST.into()])]);
    let mut endpoint = origin.tcp.open().unwrap();
    endpoint.progress().unwrap();
    impostor.set_nonblocking(true).unwrap();
    assert!(impostor.accept().is_err());

    store(&mut endpoint, 0, 7).unwrap();
    impostor.set_nonblocking(false).unwrap();
    let (mut stream, mut heard) = (impostor.accept().unwrap().0, Vec::new());
    stream.write_all(&[&b"farput/1"[..], &[2; 16 + 32]].concat()).unwrap();
    assert_eq!(quiet(&mut endpoint), Err(Error::PeerFailed { pe: 1 }));
    stream.read_to_end(&mut heard).unwrap();
    assert_eq!(heard.len(), size_of::<Hello>());
}

#[test]
fn addresses_that_refuse_or_stay_silent_are_passed_over() {
    let addresses = [2, 3, 1].map(|last| Ipv4Addr::new(127, 0, 0, last).into()).into();
    let [origin, target] =
        join([Options::default(), Options { addresses, ..Options::default() }].map(Pe::new));
    let _silent = TcpListener::bind((Ipv4Addr::new(127, 0, 0, 3), target.tcp.card.port())).unwrap();
    store_and_quiet(&origin, 7).unwrap();
    assert_eq!(target.words[0].load(Acquire), 7);
}

#[test]
fn a_refusal_reaches_only_the_endpoint_that_caused_it() {
    let [origin, _target] = pair();
    let (mut wrong, mut right) = (origin.tcp.open().unwrap(), origin.tcp.open().unwrap());
    store(&mut right, 0, 1).unwrap();
    store(&mut wrong, WORDS, 1).unwrap();
    store(&mut right, 0, 2).unwrap();
    assert_eq!(quiet(&mut right), Ok(()));
    let offset = 8 * WORDS as u64;
    assert_eq!(quiet(&mut wrong), Err(Error::NotSymmetric { pe: 1, offset, len: 8 }));
}

#[test]
fn a_peer_that_has_gone_is_reported_only_to_those_who_need_it() {
    for is_connected in [false, true] {
        let [origin, target] = pair();
        let mut finished = origin.tcp.open().unwrap();
        if is_connected {
            store(&mut finished, 0, 1).unwrap();
            store_and_quiet(&origin, 2).unwrap();
        }
        drop(target);
        assert_eq!(store_and_quiet(&origin, 3), Err(Error::PeerFailed { pe: 1 }));
        assert_eq!((finished.progress(), quiet(&mut finished)), (Ok(()), Ok(())));
    }
}

#[test]
fn the_last_descriptor_takes_a_caller_and_then_errors_name_the_limit() {
    // The limit holds for a whole process, so the test runs again in one of its own.
    if std::env::var_os("TEST_IS_LIMITED").is_none() {
        let mut again = std::process::Command::new("sh");
        again.args(["-c", r#"ulimit -n 100 && exec "$@""#, "sh"]);
        again.arg(std::env::current_exe().unwrap()).arg("the_last_descriptor");
        let output = again.env("TEST_IS_LIMITED", "1").output().unwrap();
        let said = String::from_utf8_lossy(&output.stdout);
        return assert!(output.status.success() && said.contains("1 passed"), "{said}");
    }
    let brief = Options { link_timeout: Duration::from_secs(3), ..Options::default() };
    let [first, target, second, third] =
        join([patient(), brief, patient(), patient()].map(Pe::new));
    let mut files: Vec<_> = std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect();
    let names_limit =
        |outcome: Result<()>| outcome.is_err_and(|e| e.to_string().contains("ulimit"));

    files.truncate(files.len() - 2);
    assert_eq!(store_and_quiet(&first, 1), Ok(()));
    assert!(names_limit(store_and_quiet(&second, 2)));
    files.pop();
    store(&mut third.tcp.open().unwrap(), 0, 3).unwrap();
    until(|| names_limit(target.tcp.open().unwrap().progress()));
    files.pop();
    until(|| target.words[0].load(Acquire) == 3);
}
