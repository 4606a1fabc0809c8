//! Moves messages through the pipes, and pairs them with receives by rank and tag.
//!
//! A message stays in its ring until a receive matches it. Only if it is in the way of a receive
//! with another tag is it set aside on the heap.

use std::collections::VecDeque;
use std::fmt::Debug;
use std::sync::{Arc, OnceLock};

use super::pipes::{Header, LINE, Pipes, Rings};
use crate::{Error, Result};

/// What a request shares with the thread that moves its bytes.
pub trait Transfer: Debug + Send + Sync {
    /// Lends the buffer of a send, or that of a receive.
    fn read(&self, with: &mut dyn FnMut(&[u8]));
    fn write(&self, with: &mut dyn FnMut(&mut [u8]));
    /// The other member's rank once the buffer is free, or the error.
    fn outcome(&self) -> &OnceLock<Result<usize>>;
}

/// A send or a receive that has not ended.
#[derive(Debug)]
pub struct Posted {
    pub transfer: Arc<dyn Transfer>,
    pub header: Header,
    /// It is `None` for a receive from any member.
    pub rank: Option<usize>,
}

impl Posted {
    fn end(self, outcome: Result<usize>) {
        self.transfer.outcome().get_or_init(|| outcome);
    }

    fn accepts(&self, rank: usize) -> bool {
        self.rank.is_none_or(|wanted| wanted == rank)
    }

    fn matches(&self, rank: usize, tag: u64) -> bool {
        self.accepts(rank) && self.header.label == tag
    }

    /// Ends this receive with a message that was set aside.
    fn deliver(self, message: &Aside) {
        let (one, other) = (message.bytes.len() as u64, self.header.len as u64);
        if one != other {
            let what = "a message's size in bytes, in its send and its receive,";
            return self.end(Err(Error::Mismatch { what, one, other }));
        }
        self.transfer.write(&mut |buffer| buffer.copy_from_slice(&message.bytes));
        self.end(Ok(message.rank));
    }
}

/// A message that has been taken out of its ring.
#[derive(Debug)]
struct Aside {
    rank: usize,
    tag: u64,
    bytes: Vec<u8>,
}

/// Where the message that is being read goes.
#[derive(Debug)]
enum Arriving {
    Direct(Posted),
    /// It may have a receive already, whose length is wrong.
    Aside(Aside, Option<Posted>),
}

#[derive(Debug, Default)]
struct Peer {
    sends: VecDeque<Posted>,
    /// How much of the first of those has gone.
    sent: Option<usize>,
    /// The message that is being read, and how much of it has been.
    arriving: Option<(Arriving, usize)>,
}

#[derive(Debug)]
pub struct Matcher {
    pipes: Pipes,
    peers: Vec<Peer>,
    /// Both are in the order in which they came.
    receives: VecDeque<Posted>,
    aside: VecDeque<Aside>,
}

impl Matcher {
    pub fn new(pipes: Pipes) -> Self {
        let peers = pipes.rings.pes.iter().map(|_| Peer::default()).collect();
        Self { pipes, peers, receives: VecDeque::new(), aside: VecDeque::new() }
    }

    pub fn post_send(&mut self, rank: usize, send: Posted) {
        self.peers[rank].sends.push_back(send);
        self.send_to(rank);
    }

    pub fn post_receive(&mut self, receive: Posted) {
        let found =
            self.aside.iter().position(|message| receive.matches(message.rank, message.tag));
        match found.and_then(|index| self.aside.remove(index)) {
            Some(message) => receive.deliver(&message),
            None => self.receives.push_back(receive),
        }
    }

    /// Whether every request has ended.
    pub fn is_idle(&self) -> bool {
        let is_idle = |peer: &Peer| peer.sends.is_empty() && peer.arriving.is_none();
        self.receives.is_empty() && self.peers.iter().all(is_idle)
    }

    /// Moves a piece of every stream, and ends the requests that need a member which has gone. Says
    /// whether anything has changed.
    pub fn step(&mut self) -> bool {
        let mut has_moved = false;
        for rank in 0..self.peers.len() {
            has_moved |= self.send_to(rank) | self.receive_from(rank);
        }
        has_moved || self.end_hopeless()
    }

    fn send_to(&mut self, rank: usize) -> bool {
        let Peer { sends, sent, .. } = &mut self.peers[rank];
        let Some(send) = sends.front() else { return false };
        let mut written = self.pipes.rings.check(rank).map(|()| false);
        if written.is_ok() {
            send.transfer
                .read(&mut |data| written = self.pipes.write(rank, send.header.label, data, sent));
        }
        if written.is_err() || *sent == Some(send.header.len) {
            *sent = None;
            sends.pop_front().into_iter().for_each(|send| send.end(written.map(|_| rank)));
        }
        written != Ok(false)
    }

    fn receive_from(&mut self, rank: usize) -> bool {
        let resumed = self.peers[rank].arriving.take();
        let is_new = resumed.is_none();
        let Some((mut arriving, done)) = resumed.or_else(|| Some((self.begin(rank)?, 0))) else {
            return false;
        };
        let mut read = 0;
        let len = match &mut arriving {
            Arriving::Direct(receive) => {
                receive
                    .transfer
                    .write(&mut |buffer| read = self.pipes.read(rank, &mut buffer[done..]));
                receive.header.len
            }
            Arriving::Aside(message, _) => {
                read = self.pipes.read(rank, &mut message.bytes[done..]);
                message.bytes.len()
            }
        };
        match arriving {
            _ if done + read < len => self.peers[rank].arriving = Some((arriving, done + read)),
            Arriving::Direct(receive) => receive.end(Ok(rank)),
            Arriving::Aside(message, receive) => {
                match receive.or_else(|| self.take_receive(rank, message.tag)) {
                    Some(receive) => receive.deliver(&message),
                    None => self.aside.push_back(message),
                }
            }
        }
        is_new || read > 0
    }

    /// Starts to read the next message from `rank`, if it has come and a receive is waiting.
    fn begin(&mut self, rank: usize) -> Option<Arriving> {
        self.receives.iter().find(|receive| receive.accepts(rank))?;
        let header = self.pipes.header(rank)?;
        self.pipes.consume(rank, LINE);
        Some(match self.take_receive(rank, header.label) {
            Some(receive) if receive.header == header => Arriving::Direct(receive),
            receive => Arriving::Aside(
                Aside { rank, tag: header.label, bytes: vec![0; header.len] },
                receive,
            ),
        })
    }

    fn take_receive(&mut self, rank: usize, tag: u64) -> Option<Posted> {
        let index = self.receives.iter().position(|receive| receive.matches(rank, tag))?;
        self.receives.remove(index)
    }

    /// Ends one receive whose message can no longer come, and says whether there was one.
    fn end_hopeless(&mut self) -> bool {
        let pipes = &self.pipes;
        // What a member wrote before it went must still be received, so the rings are read last.
        let cause = |wanted: Option<usize>| {
            let error = check_peer(&pipes.rings, wanted).err()?;
            let mut ranks = wanted.map_or(0..pipes.rings.pes.len(), |rank| rank..rank + 1);
            ranks.all(|rank| pipes.readable(rank).is_empty()).then_some(error)
        };
        for (rank, peer) in self.peers.iter_mut().enumerate() {
            if let Some(error) = peer.arriving.as_ref().and_then(|_| cause(Some(rank))) {
                if let Some((Arriving::Direct(receive) | Arriving::Aside(_, Some(receive)), _)) =
                    peer.arriving.take()
                {
                    receive.end(Err(error));
                }
                return true;
            }
        }
        let mut receives = self.receives.iter().enumerate();
        let Some((index, error)) =
            receives.find_map(|(index, receive)| Some((index, cause(receive.rank)?)))
        else {
            return false;
        };
        self.receives.remove(index).into_iter().for_each(|receive| receive.end(Err(error)));
        true
    }
}

/// `Ok` unless the member `rank` has gone. For any member, that is if one has failed or all have gone.
pub fn check_peer(rings: &Rings, rank: Option<usize>) -> Result<()> {
    if let Some(rank) = rank {
        return rings.check(rank);
    }
    let (mut last, mut is_any_active) = (Ok(()), false);
    for rank in (0..rings.pes.len()).filter(|&rank| rank != rings.rank) {
        match rings.check(rank) {
            Ok(()) => is_any_active = true,
            finished @ Err(Error::PeerFinished { .. }) => last = finished,
            failed => return failed,
        }
    }
    if is_any_active { Ok(()) } else { last }
}
