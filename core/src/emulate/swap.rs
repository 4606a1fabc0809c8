//! Atomics as loops of compare-and-swap.
//!
//! Requests for one word would only make each other's guesses fail. So the first of them leads:
//! its compare-and-swap applies all that are waiting, in order, and each gets the value that the
//! one before it left.

use super::{Agent, Exchange, Request, Stage};
use crate::memory::load;
use crate::world::control::Control;
use crate::{Atomic, AtomicOp, Result, Transfer, World};

impl Request {
    pub(super) fn shares_word(&self, other: &Self) -> bool {
        (self.pe, self.offset, self.atomic.width) == (other.pe, other.offset, other.atomic.width)
    }
}

impl Agent {
    /// The exchange at `leader`, and those behind it on the same word.
    fn on_same_word(&mut self, leader: usize) -> impl Iterator<Item = &mut Exchange> {
        let first = self.exchanges[leader].request;
        self.exchanges[leader..].iter_mut().filter(move |other| other.request.shares_word(&first))
    }

    /// What the first `count` requests on the leader's word make of `old`.
    fn apply(&mut self, leader: usize, count: usize, old: u64) -> u64 {
        let requests = self.on_same_word(leader).take(count);
        requests.fold(old, |value, exchange| exchange.request.atomic.apply(value))
    }

    pub(super) fn start_swap(
        &mut self,
        world: &World<'_>,
        leader: usize,
        guess: u64,
    ) -> Result<()> {
        let Exchange { request, cell, .. } = self.exchanges[leader];
        let count = self.on_same_word(leader).count();
        let new = self.apply(leader, count, guess);
        let atomic = Atomic::new(AtomicOp::CompareSwap, request.atomic.width, new).expecting(guess);
        let result = Some(world.control_address(Control::exchange_cell(cell.into())));
        self.exchanges[leader].stage = Stage::Guess(guess);
        if self.send(world, request.pe, request.offset, Transfer::Atomic { atomic, result })? {
            let (ticket, count) = (self.last, count as u8);
            self.exchanges[leader].stage = Stage::Swapping { guess, ticket, count };
        }
        Ok(())
    }

    /// Acts on the result of a compare-and-swap for `count` requests, which is complete.
    pub(super) fn end_swap(
        &mut self,
        world: &World<'_>,
        leader: usize,
        guess: u64,
        count: usize,
    ) -> Result<()> {
        let Exchange { request, cell, .. } = self.exchanges[leader];
        let cell = world.control_address(Control::exchange_cell(cell.into()));
        // SAFETY: the cell is an aligned word of the control segment.
        let mut value = unsafe { load(cell, request.atomic.width.bytes()) };
        // Requests that would leave the value as it is have happened by reading it.
        if value != guess && self.apply(leader, count, value) != value {
            return self.start_swap(world, leader, value);
        }
        let mut exchanges = self.on_same_word(leader);
        for exchange in exchanges.by_ref().take(count) {
            exchange.finish(value);
            value = exchange.request.atomic.apply(value);
        }
        if let Some(next_leader) = exchanges.next() {
            next_leader.stage = Stage::Guess(value);
        }
        Ok(())
    }
}
