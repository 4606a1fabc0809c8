//! Encodes a request as ring words.

use farput_core::{Error, Result, Signal, SignalOp};

use super::{
    Amo, Code, DEFAULT_QUEUE_PAIR, FLOAT, IN_REGION, Pair, Position, Remote, Request, Transfer,
    atomic_len, mask, op, scalar_len,
};
use crate::Version;

impl Request<'_> {
    /// How many words it takes, or an error if `version` lacks it or a field is too wide.
    #[inline(always)]
    pub fn words(&self, version: Version) -> Result<u64> {
        let mut count = 0;
        Writer { version, store: |_| count += 1 }.request(self).map(|()| count)
    }

    /// Encodes the request for the ring position `start`, and passes each word to `store` in order.
    /// On an error, `store` is never called.
    #[inline(always)]
    pub fn emit(
        &self,
        version: Version,
        start: Position,
        mut store: impl FnMut(u64),
    ) -> Result<()> {
        self.words(version)?;
        let mut nth = 0;
        let store = |word: u64| {
            store(word | start.flag(nth));
            nth += 1;
        };
        Writer { version, store }.request(self)
    }
}

/// `value`, if it fits in `len` bytes.
#[inline(always)]
fn fit(value: u64, len: usize, what: &'static str) -> Result<u64> {
    let (limit, remedy) = (mask(len), "NVSHMEM's request has no room for more");
    if value <= limit { Ok(value) } else { Err(Error::Limit { what, need: value, limit, remedy }) }
}

/// Encodes a request's words, without their lap flags.
struct Writer<S> {
    version: Version,
    store: S,
}

impl<S: FnMut(u64)> Writer<S> {
    #[inline(always)]
    fn request(&mut self, request: &Request<'_>) -> Result<()> {
        match *request {
            Request::Put(transfer) => self.transfer(op::PUT, transfer),
            Request::Get(transfer) => self.transfer(op::GET, transfer),
            Request::G(transfer) => self.transfer(op::G, transfer),
            Request::PutSignal(transfer, signal) => {
                self.extension(true, "a fused put-signal")?;
                self.transfer(op::PUT_SIGNAL, transfer)?;
                self.signal(signal)
            }
            Request::P { to, value, len } => {
                self.base(op::P, to, false)?;
                self.scalar(to, fit(value, scalar_len(len)?, "an inline value")?, len, [0, 0]);
                self.trailer(to);
                Ok(())
            }
            Request::Amo(amo) => self.amo(amo),
            Request::Fence => {
                (self.store)(u64::from(op::FENCE) << 16);
                Ok(())
            }
            Request::FencePairs(pairs) => self.pairs(op::FENCE, pairs),
            Request::QuietPairs(pairs) => self.pairs(op::QUIET, pairs),
            Request::RegionEnd(region) => {
                self.extension(true, "a region")?;
                (self.store)(u64::from(op::REGION_END) << 16 | IN_REGION << 8);
                region.to_words().into_iter().for_each(&mut self.store);
                Ok(())
            }
        }
    }

    /// An error if `what` is `used` in a version that lacks it.
    #[inline(always)]
    fn extension(&self, used: bool, what: &'static str) -> Result<()> {
        let lacking = Error::Unsupported { what, remedy: "it needs NVSHMEM 3.8.0" };
        if used && !self.version.is_extended() { Err(lacking) } else { Ok(()) }
    }

    #[inline(always)]
    fn base(&mut self, opcode: u8, remote: Remote, in_region: bool) -> Result<()> {
        let (paired, size) = (remote.queue_pair != DEFAULT_QUEUE_PAIR, self.version.max_pes());
        self.extension(paired, "a choice of queue pair")?;
        self.extension(in_region, "a region")?;
        if remote.pe >= size {
            return Err(Error::BadPe { pe: remote.pe, size });
        }
        let opcode = u64::from(opcode + if paired { op::PAIRED } else { 0 });
        let group = if in_region { IN_REGION | 1 } else { 1 };
        (self.store)(fit(remote.offset, 5, "an offset")? << 24 | opcode << 16 | group << 8);
        Ok(())
    }

    #[inline(always)]
    fn transfer(&mut self, opcode: u8, transfer: Transfer) -> Result<()> {
        let Transfer { remote, local, len, in_region } = transfer;
        let pair = if self.version.is_extended() { remote.queue_pair.into() } else { 0_u64 };
        self.base(opcode, remote, in_region)?;
        (self.store)(local & !0xff);
        (self.store)(fit(len, 6, "bytes in one transfer")? << 16 | (local & 0xff) << 8);
        (self.store)(pair << 32 | (remote.pe as u64) << 16);
        Ok(())
    }

    #[inline(always)]
    fn signal(&mut self, Signal { offset, op, value }: Signal) -> Result<()> {
        let code = match op {
            SignalOp::Set => Code::SignalSet,
            SignalOp::Add => Code::SignalAdd,
            _ => return Err(Error::Invalid { rule: "NVSHMEM's signals only set or add" }),
        };
        let offset = fit(offset, 5, "a signal's offset")?;
        (self.store)(offset << 24 | (code as u64) << 16 | (value & 0xff) << 8);
        (self.store)(value & !0xff);
        Ok(())
    }

    /// Writes the two words that hold a value, its PE and its size. `spare` fills byte 1 of each.
    #[inline(always)]
    fn scalar(&mut self, remote: Remote, value: u64, len: usize, spare: [u8; 2]) {
        (self.store)(value << 32 | (remote.pe as u64) << 16 | u64::from(spare[0]) << 8);
        (self.store)(value >> 32 << 32 | (len as u64) << 16 | u64::from(spare[1]) << 8);
    }

    #[inline(always)]
    fn trailer(&mut self, remote: Remote) {
        if remote.queue_pair != DEFAULT_QUEUE_PAIR {
            (self.store)(u64::from(remote.queue_pair) << 32);
        }
    }

    #[inline(always)]
    fn amo(&mut self, amo: Amo) -> Result<()> {
        let len = atomic_len(amo.len)?;
        let operand = fit(amo.operand, len, "an atomic's operand")?;
        let comparand = fit(amo.comparand, len, "an atomic's comparand")?;
        let code = amo.code as u8 | if amo.float { FLOAT } else { 0 };
        self.extension(amo.float, "a floating-point atomic")?;
        self.base(op::AMO, amo.target, false)?;
        self.scalar(amo.target, operand, len, [code, comparand as u8]);
        (self.store)(comparand & !0xff);
        (self.store)(fit(amo.ticket, 7, "a ticket")? << 8);
        self.trailer(amo.target);
        Ok(())
    }

    #[inline(always)]
    fn pairs(&mut self, opcode: u8, pairs: &[Pair]) -> Result<()> {
        self.extension(true, "a choice of queue pair")?;
        let opcode = u64::from(opcode + op::PAIRED);
        (self.store)(fit(pairs.len() as u64, 4, "queue pairs")? << 32 | opcode << 16);
        for pair in pairs {
            (self.store)(u64::from(pair.queue_pair) << 32 | u64::from(pair.pe) << 16 | opcode << 8);
        }
        Ok(())
    }
}
