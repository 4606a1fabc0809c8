//! The model's reading of a work queue entry. It shares no code or constant with the device header.

/// A key, and an address that it must cover.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub key: u32,
    pub address: u64,
}

#[derive(Clone, Copy, Debug)]
pub enum Verb {
    Inline([u8; 28]),
    Write(Place),
    Read(Place),
    FetchAdd { operand: u64, result: Place },
    CompareSwap { value: u64, expected: u64, result: Place },
}

#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub verb: Verb,
    pub remote: Place,
    pub len: usize,
    pub fenced: bool,
}

/// A rule of the format that was broken.
pub type Violation = &'static str;

pub fn require(holds: bool, rule: Violation) -> Result<(), Violation> {
    holds.then_some(()).ok_or(rule)
}

impl Request {
    /// Reads the entry that should be number `index` of the queue pair `number`.
    pub fn parse(slot: &[u8; 64], index: u64, number: u32) -> Result<Self, Violation> {
        let word = |at: usize| u32::from_be_bytes(*slot[at..].first_chunk().expect("it is within"));
        let long = |at: usize| u64::from_be_bytes(*slot[at..].first_chunk().expect("it is within"));
        let place = |at: usize| Place { key: word(at + 4), address: long(at + 8) };
        require(word(0) >> 8 == u32::from(index as u16), "an entry carries its own counter")?;
        require(word(4) >> 8 == number, "an entry carries its pair's number")?;
        require(word(8) & !0x80 == 0x08, "an entry has no flags but completion and fence")?;
        require(word(12) | word(28) == 0, "reserved fields are zero")?;
        let (verb, len, segments) = match slot[3] {
            // With no data segment, a write needs no key and only asks for an answer.
            0x08 if slot[7] == 2 => (Verb::Inline([0; 28]), 0, 2),
            0x08 if word(32) >> 31 == 1 => {
                let len = word(32) << 1 >> 1;
                require(len <= 28, "inline data fits its slot")?;
                let data = *slot.last_chunk().expect("it is within");
                (Verb::Inline(data), len, 2 + (4 + len).div_ceil(16))
            }
            0x08 => (Verb::Write(place(32)), word(32), 3),
            0x10 => (Verb::Read(place(32)), word(32), 3),
            0x11 => {
                let (value, expected) = (long(32), long(40));
                (Verb::CompareSwap { value, expected, result: place(48) }, word(48), 4)
            }
            0x12 => (Verb::FetchAdd { operand: long(32), result: place(48) }, word(48), 4),
            _ => return Err("the opcode is a write, a read or an atomic"),
        };
        require(u32::from(slot[7]) == segments, "the segment count fits the opcode")?;
        // The NIC takes a length of 0 to mean 2 GiB.
        let fits = segments == 2 || (1..1 << 31).contains(&len);
        require(fits, "the length is from 1 byte to below 2 GiB")?;
        let is_atomic = matches!(slot[3], 0x11 | 0x12);
        require(!is_atomic || (len == 8 && long(16) % 8 == 0), "an atomic has 8 aligned bytes")?;
        let remote = Place { key: word(24), address: long(16) };
        Ok(Self { verb, remote, len: len as usize, fenced: slot[11] & 0x80 != 0 })
    }

    /// Whether it is a read or an atomic, for which a fenced request waits.
    pub fn fetches(&self) -> bool {
        !matches!(self.verb, Verb::Inline(_) | Verb::Write(_))
    }

    pub fn local(&self) -> Option<Place> {
        match self.verb {
            Verb::Inline(_) => None,
            Verb::Write(place) | Verb::Read(place) => Some(place),
            Verb::FetchAdd { result, .. } | Verb::CompareSwap { result, .. } => Some(result),
        }
    }
}
