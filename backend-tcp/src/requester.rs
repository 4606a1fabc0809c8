//! The origin's end of a connection: it queues requests, sends them, and checks the replies.

use std::collections::VecDeque;
use std::io;
use std::ptr::NonNull;

use farput_core::{Operation, Ticket, Transfer};

use crate::limits::{FETCHES, LARGEST_COPIED, QUEUED_PUTS, SEND_BUFFER};
use crate::stream::{Inbox, Stream, append, piece};
use crate::wire::{Action, LONGEST_HEADER, Refusal, Reply, Request, malformed};

/// An endpoint's number within its transport. Its low 16 bits are the tag of its requests.
pub type Owner = u64;

/// A local buffer that a request still needs.
struct Loan {
    number: u64,
    owner: Owner,
    ticket: Ticket,
    /// `None` once the owner has taken it back.
    start: Option<NonNull<u8>>,
    len: usize,
    moved: usize,
}

/// A put whose bytes are sent from the caller's memory.
struct LargePut {
    source: Loan,
    /// Where in the queue its bytes belong.
    position: usize,
    /// Its bytes, if the owner has taken the source back.
    copy: Vec<u8>,
}

#[derive(Default)]
pub struct Requester {
    /// Requests, with the bytes of the small puts among them.
    queue: Vec<u8>,
    /// How many bytes of `queue` have been sent.
    sent: usize,
    large_puts: VecDeque<LargePut>,
    fetches: VecDeque<Loan>,
    /// Whether the next bytes to come belong to the first of `fetches`.
    is_fetching: bool,
    inbox: Inbox,
    /// The numbers of the last request that was queued, offered to the stream, and called done.
    queued: u64,
    offered: u64,
    done: u64,
    /// The latest for each tag.
    refusals: Vec<Refusal>,
}

// SAFETY: the buffers are lent to the transport, and any thread may touch them.
unsafe impl Send for Requester {}

impl Requester {
    /// The number of the last request that the target has called done.
    #[inline]
    pub fn done(&self) -> u64 {
        self.done
    }

    /// Whether a reply is still to come for something that was offered to the stream.
    #[inline]
    pub fn awaits_reply(&self) -> bool {
        self.offered > self.done
    }

    /// How many queued bytes have yet to be sent, without those of large puts.
    #[inline]
    pub fn unsent(&self) -> usize {
        self.queue.len() - self.sent
    }

    /// Queues an operation and returns its number, unless a limit is reached.
    ///
    /// # Safety
    ///
    /// Its buffer stays valid for as long as [`borrows`](Self::borrows) says so.
    #[inline]
    pub unsafe fn push(&mut self, operation: &Operation, owner: Owner) -> Option<u64> {
        let Operation { offset, transfer, ticket, .. } = *operation;
        let (number, len) = (self.queued + 1, transfer.bytes());
        let loan = |start| Loan { number, owner, ticket, start: Some(start), len, moved: 0 };
        let (action, fetches_into) = match transfer {
            Transfer::Store { value, len } => (Action::Store { value, len }, None),
            Transfer::Put { len, .. } => (Action::Put { len }, None),
            Transfer::Get { destination, len } => (Action::Get { len }, Some(destination)),
            Transfer::Atomic { atomic, result } => {
                (Action::Atomic { atomic, fetches: result.is_some() }, result)
            }
            _ => unreachable!("the core sends only the kinds of transfer that were declared"),
        };
        let is_large_put = matches!(action, Action::Put { len } if len > LARGEST_COPIED);
        if self.queue.len() > SEND_BUFFER - LARGEST_COPIED - LONGEST_HEADER
            || (is_large_put && self.large_puts.len() == QUEUED_PUTS)
            || (fetches_into.is_some() && self.fetches.len() == FETCHES)
        {
            return None;
        }
        Request { tag: owner as u16, offset, action }.emit(&mut self.queue);
        match transfer {
            Transfer::Put { source, .. } if is_large_put => {
                let (source, position) = (loan(source), self.queue.len());
                self.large_puts.push_back(LargePut { source, position, copy: Vec::new() });
            }
            // SAFETY: the caller vouches for the buffer.
            Transfer::Put { source, .. } => unsafe { append(&mut self.queue, source, len, false) },
            _ => fetches_into.into_iter().for_each(|into| self.fetches.push_back(loan(into))),
        }
        self.queued = number;
        Some(number)
    }

    /// Sends as much as the stream takes.
    pub fn send(&mut self, stream: &mut impl Stream) -> io::Result<()> {
        self.offered = self.queued;
        while self.unsent() > 0 || !self.large_puts.is_empty() {
            // One write takes the requests up to the first large put, its bytes, and the requests
            // that follow, such as its signal.
            let position = |nth| self.large_puts.get(nth).map_or(self.queue.len(), |p| p.position);
            let before = &self.queue[self.sent..position(0)];
            let after = &self.queue[position(0)..position(1)];
            let mut pieces = [before, &[], after].map(|part| piece(part.as_ptr(), part.len()));
            if let Some(LargePut { source, copy, .. }) = self.large_puts.front() {
                let start = source.start.map_or(copy.as_ptr(), |start| start.as_ptr());
                pieces[1] = piece(start.wrapping_add(source.moved), source.len - source.moved);
            }
            let count = if self.large_puts.is_empty() { 1 } else { 3 };
            // SAFETY: the pieces are slices, or what is left of a buffer that is still lent.
            let sent = unsafe { stream.send(&pieces[..count]) }?;
            if sent == 0 {
                return Ok(());
            }
            let of_put = sent.saturating_sub(before.len()).min(pieces[1].iov_len);
            self.sent += sent - of_put;
            if let Some(LargePut { source, .. }) = self.large_puts.front_mut() {
                source.moved += of_put;
                if source.moved == source.len {
                    self.large_puts.pop_front();
                }
            }
        }
        self.queue.clear();
        self.sent = 0;
        Ok(())
    }

    /// Takes in the replies that have come.
    pub fn receive(&mut self, stream: &mut impl Stream) -> io::Result<()> {
        loop {
            if self.is_fetching {
                if !self.receive_data(stream)? {
                    return Ok(());
                }
            } else if let Some((reply, size)) = Reply::parse(self.inbox.unread())? {
                self.inbox.consume(size);
                self.accept(reply)?;
            } else if !self.inbox.fill(stream)? {
                return Ok(());
            }
        }
    }

    /// Moves more bytes of the first fetch, and says whether it could.
    fn receive_data(&mut self, stream: &mut impl Stream) -> io::Result<bool> {
        let fetch = &mut self.fetches[0];
        // A scalar is written in one piece, since a kernel may be watching for it.
        if fetch.len <= 8 && self.inbox.unread().len() < fetch.len {
            return self.inbox.fill(stream);
        }
        // SAFETY: the buffer is still lent, and the fetch has bytes left.
        let moved = unsafe {
            let into = fetch.start.map(|start| start.add(fetch.moved));
            self.inbox.take_payload(stream, into, fetch.len - fetch.moved)
        }?;
        fetch.moved += moved;
        if fetch.moved == fetch.len {
            self.fetches.pop_front();
            self.is_fetching = false;
        }
        Ok(moved > 0)
    }

    fn accept(&mut self, reply: Reply) -> io::Result<()> {
        let next_fetch = self.fetches.front().map(|fetch| fetch.number);
        let next_put = self.large_puts.front().map(|put| put.source.number);
        let is_open = |number| self.done < number && number <= self.offered;
        match reply {
            // A request that is done has let go of its buffer, whatever a peer claims.
            Reply::Done { number }
                if is_open(number) && next_fetch.iter().chain(&next_put).all(|&n| n > number) =>
            {
                self.done = number;
            }
            Reply::Data { number } if next_fetch == Some(number) => self.is_fetching = true,
            Reply::Refused(refusal) if is_open(refusal.number) => {
                if next_fetch == Some(refusal.number) {
                    self.fetches.pop_front();
                }
                self.refusals.retain(|earlier| earlier.tag != refusal.tag);
                self.refusals.push(refusal);
            }
            _ => return Err(malformed("a reply that matches no request")),
        }
        Ok(())
    }

    /// A request of `owner`'s, from number `first` on, that the target has refused.
    #[inline]
    pub fn refusal(&self, owner: Owner, first: u64) -> Option<&Refusal> {
        self.refusals.iter().find(|refusal| refusal.tag == owner as u16 && refusal.number >= first)
    }

    /// Whether an operation of `owner`'s with a ticket up to `ticket` still has its buffer.
    pub fn borrows(&self, owner: Owner, ticket: Ticket) -> bool {
        let mut loans = self.large_puts.iter().map(|put| &put.source).chain(&self.fetches);
        loans.any(|loan| loan.owner == owner && loan.ticket <= ticket && loan.start.is_some())
    }

    /// Stops touching those of `owner`'s buffers that overlap `addresses`. Their requests stay in
    /// flight, since the connection is shared: a put sends a copy, and a fetch is discarded.
    pub fn release(&mut self, owner: Owner, addresses: &std::ops::Range<usize>) {
        let take = |loan: &mut Loan| {
            let (is_owners, len) = (loan.owner == owner, loan.len);
            loan.start.take_if(|start| {
                let start = start.addr().get();
                is_owners && start < addresses.end && addresses.start < start + len
            })
        };
        self.fetches.iter_mut().for_each(|fetch| _ = take(fetch));
        for put in &mut self.large_puts {
            if let Some(source) = take(&mut put.source) {
                // SAFETY: the buffer was lent until now.
                unsafe { append(&mut put.copy, source, put.source.len, false) };
            }
        }
    }

    /// Frees all that is queued, once the connection is lost. What is not done never will be.
    pub fn discard(&mut self) {
        let refusals = std::mem::take(&mut self.refusals);
        *self = Self { queued: self.queued, done: self.done, refusals, ..Self::default() };
    }
}
