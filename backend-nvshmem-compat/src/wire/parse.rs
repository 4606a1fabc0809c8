//! Decodes ring words into a request. Reserved bits are ignored, as in NVSHMEM's own proxy.

use farput_core::{Error, Result, Signal, SignalOp};

use super::{
    Amo, Code, DEFAULT_QUEUE_PAIR, FLOAT, IN_REGION, Pair, Position, Region, Remote, Request,
    Transfer, atomic_len, mask, op, scalar_len,
};
use crate::Version;

pub(super) const BAD_FLAG: Error = Error::Invalid {
    rule: "a word in NVSHMEM's ring has a flag byte that no request has: something overwrote it",
};

const LOW_BYTE: u64 = 0xff;
const HIGH_HALF: u64 = !0 << 32;

/// Why there is no request.
enum Stop {
    Incomplete,
    Bad(Error),
}

impl From<Error> for Stop {
    #[inline(always)]
    fn from(error: Error) -> Self {
        Self::Bad(error)
    }
}

struct Reader<L> {
    version: Version,
    start: Position,
    load: L,
    taken: u64,
}

impl<'a> Request<'a> {
    /// The request at `start`, and how many words it has, if all of them have arrived. It never
    /// waits. `load` gives the `nth` word from `start`, and a list of queue pairs goes into `pairs`.
    #[inline(always)]
    pub fn parse(
        version: Version,
        start: Position,
        load: impl FnMut(u64) -> u64,
        pairs: &'a mut [Pair],
    ) -> Result<Option<(Self, u64)>> {
        let mut reader = Reader { version, start, load, taken: 0 };
        match reader.request(pairs) {
            Ok(request) => Ok(Some((request, reader.taken))),
            Err(Stop::Incomplete) => Ok(None),
            Err(Stop::Bad(error)) => Err(error),
        }
    }
}

/// The PE, offset and value of an 8-byte inline put whose words all have this `flag`.
#[inline(always)]
pub(crate) fn plain_store([base, low, high]: [u64; 3], flag: u64) -> Option<(usize, u64, u64)> {
    let differences = (base ^ (u64::from(op::P) << 16 | flag)) & 0xff_00ff
        | (low ^ flag) & LOW_BYTE
        | (high ^ (8 << 16 | flag)) & 0xffff_00ff;
    (differences == 0).then_some((short(low), base >> 24, joined(low, high)))
}

/// The PE, offset, source and length of a put whose words all have this `flag`.
#[inline(always)]
pub(crate) fn plain_put(
    [base, address, size, peer]: [u64; 4],
    flag: u64,
) -> Option<(usize, u64, u64, u64)> {
    let differences = (base ^ (u64::from(op::PUT) << 16 | flag)) & 0xff_00ff
        | ((address ^ flag) | (size ^ flag) | (peer ^ flag)) & LOW_BYTE;
    (differences == 0).then_some((short(peer), base >> 24, spliced(size, address), size >> 16))
}

/// Bytes 2 and 3, which hold a PE or a size.
#[inline(always)]
fn short(word: u64) -> usize {
    usize::from((word >> 16) as u16)
}

/// Joins a value that is split across the high halves of two words.
#[inline(always)]
fn joined(low: u64, high: u64) -> u64 {
    low >> 32 | high & HIGH_HALF
}

/// The value whose low byte is byte 1 of `low`, and whose other bytes are in place in `rest`.
#[inline(always)]
fn spliced(low: u64, rest: u64) -> u64 {
    low >> 8 & LOW_BYTE | rest & !LOW_BYTE
}

impl<L: FnMut(u64) -> u64> Reader<L> {
    #[inline(always)]
    fn word(&mut self) -> Result<u64, Stop> {
        let word = (self.load)(self.taken);
        let difference = (word ^ self.start.flag(self.taken)) & LOW_BYTE;
        self.taken += 1;
        match difference {
            0 => Ok(word),
            _ if difference & 1 == 1 => Err(Stop::Incomplete),
            _ => Err(BAD_FLAG.into()),
        }
    }

    #[inline(always)]
    fn request<'a>(&mut self, pairs: &'a mut [Pair]) -> Result<Request<'a>, Stop> {
        let base = self.word()?;
        let (opcode, extended) = ((base >> 16) as u8, self.version.is_extended());
        let paired = extended && opcode > op::PAIRED;
        Ok(match opcode - if paired { op::PAIRED } else { 0 } {
            op::PUT => Request::Put(self.transfer(base, paired)?),
            op::GET => Request::Get(self.transfer(base, paired)?),
            op::G => Request::G(self.transfer(base, paired)?),
            op::PUT_SIGNAL if extended => {
                Request::PutSignal(self.transfer(base, paired)?, self.signal()?)
            }
            op::P => {
                let (low, high) = (self.word()?, self.word()?);
                let (to, len) = (self.trailed(base, low, paired)?, scalar_len(short(high))?);
                Request::P { to, value: joined(low, high) & mask(len), len }
            }
            op::AMO => Request::Amo(self.amo(base, paired)?),
            op::FENCE if paired => Request::FencePairs(self.pairs(base, pairs)?),
            op::FENCE => Request::Fence,
            op::QUIET if paired => Request::QuietPairs(self.pairs(base, pairs)?),
            op::REGION_END if extended && !paired => {
                let words = [self.word()?, self.word()?, self.word()?, self.word()?];
                Request::RegionEnd(Region::from_words(words))
            }
            _ => return Err(Error::BadOpcode { opcode: opcode.into() }.into()),
        })
    }

    /// Decodes a request's target. `pe_word` holds the PE, and `pair_word` the queue pair, if any.
    #[inline(always)]
    fn remote(&self, base: u64, pe_word: u64, pair_word: Option<u64>) -> Result<Remote> {
        let (pe, size) = (short(pe_word), self.version.max_pes());
        let queue_pair = pair_word.map_or(DEFAULT_QUEUE_PAIR, |word| (word >> 32) as u32);
        let remote = Remote { pe, offset: base >> 24, queue_pair };
        if pe < size { Ok(remote) } else { Err(Error::BadPe { pe, size }) }
    }

    /// Like `remote`, for a request whose queue pair, if any, follows in an extra word.
    #[inline(always)]
    fn trailed(&mut self, base: u64, pe_word: u64, paired: bool) -> Result<Remote, Stop> {
        let pair_word = if paired { Some(self.word()?) } else { None };
        Ok(self.remote(base, pe_word, pair_word)?)
    }

    #[inline(always)]
    fn transfer(&mut self, base: u64, paired: bool) -> Result<Transfer, Stop> {
        let (address, size, peer) = (self.word()?, self.word()?, self.word()?);
        Ok(Transfer {
            remote: self.remote(base, peer, paired.then_some(peer))?,
            local: spliced(size, address),
            len: size >> 16,
            in_region: self.version.is_extended() && base >> 8 & IN_REGION != 0,
        })
    }

    #[inline(always)]
    fn signal(&mut self) -> Result<Signal, Stop> {
        let (first, rest) = (self.word()?, self.word()?);
        let op = match Code::numbered((first >> 16) as u8) {
            Some(Code::SignalSet) => SignalOp::Set,
            Some(Code::SignalAdd) => SignalOp::Add,
            _ => {
                let rule = "a signal's operation is NVSHMEM_SIGNAL_SET or NVSHMEM_SIGNAL_ADD";
                return Err(Error::Invalid { rule }.into());
            }
        };
        Ok(Signal { offset: first >> 24, op, value: spliced(first, rest) })
    }

    #[inline(always)]
    fn amo(&mut self, base: u64, paired: bool) -> Result<Amo, Stop> {
        let (low, high) = (self.word()?, self.word()?);
        let (comparand, ticket) = (spliced(high, self.word()?), self.word()? >> 8);
        let (target, len) = (self.trailed(base, low, paired)?, atomic_len(short(high))?);
        let number = (low >> 8) as u8;
        let float = self.version.is_extended() && number & FLOAT != 0;
        let unknown = Error::Invalid { rule: "an atomic's code is none that this NVSHMEM has" };
        Ok(Amo {
            target,
            code: Code::numbered(if float { number - FLOAT } else { number }).ok_or(unknown)?,
            float,
            len,
            operand: joined(low, high) & mask(len),
            comparand: comparand & mask(len),
            ticket,
        })
    }

    #[inline(always)]
    fn pairs<'a>(&mut self, base: u64, room: &'a mut [Pair]) -> Result<&'a [Pair], Stop> {
        // A request as long as the ring would overwrite its own start.
        let (need, limit) = (base >> 32, (room.len() as u64).min(self.start.ring_bytes / 8 - 1));
        if need > limit {
            let (what, remedy) = ("queue pairs in one fence or quiet", "make several calls");
            return Err(Error::Limit { what, need, limit, remedy }.into());
        }
        let pairs = &mut room[..need as usize];
        for pair in &mut *pairs {
            let word = self.word()?;
            *pair = Pair { pe: short(word) as u16, queue_pair: (word >> 32) as u32 };
        }
        Ok(pairs)
    }
}
