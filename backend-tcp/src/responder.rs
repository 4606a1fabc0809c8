//! The target's end of a connection: it checks each request, executes it and replies.

use std::io;
use std::ptr::NonNull;
use std::sync::atomic::{Ordering, fence};

use farput_core::Transfer;

use crate::limits::{LARGEST_COPIED, SEND_BUFFER};
use crate::segments::Segments;
use crate::stream::{Inbox, Stream, append, piece};
use crate::wire::{Action, LONGEST_HEADER, Refusal, Reply, Request};

/// Stands in for the rest of a get whose segment has been detached.
static ZEROS: [u8; 4096] = [0; 4096];

/// A put or get whose bytes are on their way. Its segment may be detached meanwhile, so its
/// address is looked up again for each part.
#[derive(Clone, Copy)]
struct Partial {
    request: Request,
    moved: usize,
    is_refused: bool,
}

#[derive(Default)]
pub struct Responder {
    inbox: Inbox,
    replies: Vec<u8>,
    /// How many bytes of `replies` have been sent.
    sent: usize,
    partial: Option<Partial>,
    /// The numbers of the last request that has ended, and of the last that a reply calls done.
    ended: u64,
    acknowledged: u64,
}

impl Responder {
    /// Serves requests until the stream has no more, or takes no more replies.
    pub fn serve(&mut self, stream: &mut impl Stream, segments: &Segments) -> io::Result<()> {
        loop {
            if let Some(partial) = self.partial {
                match (self.resume(partial, stream, segments)?, partial.request.action) {
                    (true, _) => {}
                    // No reply can be sent in the middle of a get's bytes.
                    (false, Action::Get { .. }) => return Ok(()),
                    (false, _) => break,
                }
            } else if self.replies.len() > SEND_BUFFER - LARGEST_COPIED - 2 * LONGEST_HEADER {
                // A peer that does not read its replies is served no further.
                if !self.send_replies(stream)? {
                    return Ok(());
                }
            } else if let Some((request, size)) = Request::parse(self.inbox.unread())? {
                self.inbox.consume(size);
                self.execute(request, segments);
            } else if !self.inbox.fill(stream)? {
                break;
            }
        }
        self.acknowledge();
        self.send_replies(stream).map(drop)
    }

    #[inline]
    fn execute(&mut self, request: Request, segments: &Segments) {
        let (target, number) = (segments.find(request.offset, request.len()), self.ended + 1);
        let partial = Some(Partial { request, moved: 0, is_refused: target.is_none() });
        match (request.action, target) {
            (Action::Put { .. }, _) => return self.partial = partial,
            (_, None) => {}
            (Action::Store { value, len }, Some(target)) => {
                // SAFETY: the parser has checked the length and alignment, and `find` the bounds.
                unsafe { Transfer::Store { value, len }.execute(target) }
            }
            (Action::Get { len }, Some(_)) if len > LARGEST_COPIED => {
                self.acknowledge();
                Reply::Data { number }.emit(&mut self.replies);
                return self.partial = partial;
            }
            (Action::Get { len }, Some(source)) => {
                Reply::Data { number }.emit(&mut self.replies);
                // SAFETY: `find` has checked the bounds.
                unsafe { append(&mut self.replies, source, len, true) };
            }
            (Action::Atomic { atomic, fetches }, Some(word)) => {
                let mut old = 0_u64;
                let result = Some(NonNull::from(&mut old).cast());
                // SAFETY: the parser has checked the alignment, and `find` the bounds.
                unsafe { Transfer::Atomic { atomic, result }.execute(word) };
                if fetches {
                    Reply::Data { number }.emit(&mut self.replies);
                    self.replies.extend_from_slice(&old.to_ne_bytes()[..request.len()]);
                }
            }
        }
        self.end(&request, target.is_none());
    }

    /// Moves more bytes of a put or a large get, and says whether it could.
    #[inline]
    fn resume(
        &mut self,
        mut partial: Partial,
        stream: &mut impl Stream,
        segments: &Segments,
    ) -> io::Result<bool> {
        let request = partial.request;
        let left = request.len() - partial.moved;
        let place = segments.find(request.offset + partial.moved as u64, left);
        let place = place.filter(|_| !partial.is_refused);
        partial.is_refused = place.is_none();
        let moved = if let Action::Put { .. } = request.action {
            // SAFETY: `find` has checked the bounds, and a partial request has bytes left.
            unsafe { self.inbox.take_payload(stream, place, left) }?
        } else {
            let zeros = piece(ZEROS.as_ptr(), left.min(ZEROS.len()));
            let data = place.map_or(zeros, |source| piece(source.as_ptr(), left));
            let header = &self.replies[self.sent..];
            // SAFETY: the header is a slice, and `find` has checked the bounds of the data.
            let sent = unsafe { stream.send(&[piece(header.as_ptr(), header.len()), data]) }?;
            self.sent += sent.min(header.len());
            sent.saturating_sub(header.len())
        };
        partial.moved += moved;
        self.partial = Some(partial).filter(|_| moved < left);
        if moved == left {
            self.end(&request, partial.is_refused);
        }
        Ok(moved > 0)
    }

    #[inline]
    fn end(&mut self, request: &Request, is_refused: bool) {
        self.ended += 1;
        if is_refused {
            let (Request { tag, offset, .. }, len) = (*request, request.len() as u64);
            Reply::Refused(Refusal { number: self.ended, tag, offset, len })
                .emit(&mut self.replies);
        }
    }

    fn acknowledge(&mut self) {
        if self.acknowledged < self.ended {
            // Makes the requests' writes visible to every PE before their sender can hear of them.
            fence(Ordering::SeqCst);
            Reply::Done { number: self.ended }.emit(&mut self.replies);
            self.acknowledged = self.ended;
        }
    }

    /// Says whether all replies have been sent.
    fn send_replies(&mut self, stream: &mut impl Stream) -> io::Result<bool> {
        while let unsent @ [_, ..] = &self.replies[self.sent..] {
            // SAFETY: the piece is a slice.
            match unsafe { stream.send(&[piece(unsent.as_ptr(), unsent.len())]) }? {
                0 => return Ok(false),
                sent => self.sent += sent,
            }
        }
        self.replies.clear();
        self.sent = 0;
        Ok(true)
    }
}
