//! Frames in both directions over one socket.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::PollFlags;
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

use super::frame::{Decoder, Frame, LONGEST_GREETING};
use super::poll::await_event;
use super::socket::Socket;
use crate::deadline::Deadline;

/// A socket, and what has been read from it.
#[derive(Debug)]
pub struct Connection {
    pub socket: Socket,
    pub(super) decoder: Decoder,
    /// The descriptors that have come with frames. While it is `None`, any that come are closed.
    pub files: Option<Vec<OwnedFd>>,
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Connection {
    pub(super) fn new(socket: Socket) -> Self {
        Self { socket, decoder: Decoder::new(LONGEST_GREETING), files: None }
    }

    pub fn send(&self, frame: &Frame, deadline: &Deadline) -> io::Result<()> {
        self.send_encoded(&frame.encode(), deadline)
    }

    pub fn send_encoded(&self, mut frames: &[u8], deadline: &Deadline) -> io::Result<()> {
        loop {
            frames = &frames[self.send_some(frames)?..];
            if frames.is_empty() {
                return Ok(());
            }
            await_event(self, PollFlags::OUT, deadline)?;
        }
    }

    /// Sends as many of `bytes` as the socket has room for, and gives their number.
    pub fn send_some(&self, bytes: &[u8]) -> io::Result<usize> {
        match retry_on_intr(|| net::send(self, bytes, SendFlags::NOSIGNAL)) {
            Err(Errno::AGAIN) => Ok(0),
            sent => Ok(sent?),
        }
    }

    /// Sends a short frame with two descriptors, on a local socket.
    pub fn send_files(
        &self,
        frame: &Frame,
        files: [BorrowedFd<'_>; 2],
        deadline: &Deadline,
    ) -> io::Result<()> {
        let (bytes, mut space) =
            (frame.encode(), [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        loop {
            match net::sendmsg(self, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL) {
                // The kernel limits a user's descriptors in transit, and their receivers make room.
                Err(Errno::TOOMANYREFS | Errno::AGAIN | Errno::INTR) if !deadline.has_passed() => {
                    deadline.back_off()
                }
                sent => return self.send_encoded(&bytes[sent?..], deadline),
            }
        }
    }

    /// The next frame, if all of it has arrived. The end of the stream is an error.
    pub fn receive(&mut self) -> io::Result<Option<Frame>> {
        loop {
            if let Some(frame) = self.decoder.next_frame()? {
                return Ok(Some(frame));
            }
            let mut bytes = [0; 8 << 10];
            match self.read(&mut bytes) {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(len) => self.decoder.feed(&bytes[..len]),
                Err(Errno::AGAIN) => return Ok(None),
                Err(Errno::INTR) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
    }

    fn read(&mut self, bytes: &mut [u8]) -> Result<usize, Errno> {
        let Some(files) = &mut self.files else {
            return Ok(net::recv(&self.socket, bytes, RecvFlags::empty())?.0);
        };
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let data = &mut [IoSliceMut::new(bytes)];
        let got = net::recvmsg(&self.socket, data, &mut control, RecvFlags::CMSG_CLOEXEC)?;
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(received) = message {
                *files = received.collect();
            }
        }
        Ok(got.bytes)
    }

    pub fn await_frame(&mut self, deadline: &Deadline) -> io::Result<Frame> {
        loop {
            if let Some(frame) = self.receive()? {
                return Ok(frame);
            }
            await_event(&*self, PollFlags::IN, deadline)?;
        }
    }
}
