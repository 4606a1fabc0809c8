//! The libfabric transport, beside plain libfabric calls on the same provider.

use std::cell::Cell;
use std::ptr::NonNull;

use anyhow::{Result, anyhow, ensure};
use farput::{Backend, Context, Job, Slice, Var};
use farput_backend_libfabric::raw::{self, Domain, Endpoint, Local, Name, Registration, Remote};
use farput_backend_libfabric::{Options, Provider};
use farput_core::{Bootstrap, Region};

use super::Bench;
use super::pair::{partner, pattern, verify};
use super::report::{Row, Target};

const LARGE: usize = 4 << 20;

/// Each round does this many times its count, so that its first operation weighs little.
const REPEAT: u64 = 4;

/// The libfabric call that does the same as one of farput's. `p` arrives whole, and a write need not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Call {
    Write,
    AtomicWrite,
    Read,
}

pub fn run(bench: &mut Bench, job: &Job) -> Result<()> {
    let context = job.context();
    if job.backend() != Some(Backend::Libfabric) || context.team_shared().size() > 1 {
        bench.skip("it needs --backend libfabric, and FARPUT_SHARED_MEMORY=off on one machine");
        return Ok(());
    }
    let (leads, peer) = (context.pe() == 0, partner(context));
    // Both sides write the same pages from the same pages, so that neither has luckier memory.
    let array = context.alloc_aligned::<u64>(LARGE / 8, 4096)?;
    let round = context.alloc_zeroed::<u64>(1)?;
    let (array, mut local) = (Slice::from(&array), pattern(1, LARGE / 8));
    let buffer = NonNull::from(&mut local[..]);
    let plain = Plain::open(job, array, buffer.cast(), round.at(0))?;

    let cases = [
        ("put and quiet, 8 bytes", Call::Write, 1),
        ("p and quiet", Call::AtomicWrite, 1),
        ("get, 8 bytes", Call::Read, 1),
        ("put and quiet, 4 MiB", Call::Write, LARGE / 8),
    ];
    for (nth, (name, call, words)) in cases.into_iter().enumerate() {
        let expected = pattern(nth, words);
        // SAFETY: the buffer is reached only through `buffer`, and no operation is in flight between
        // two calls, during which each of these references is made and dropped.
        let local =
            || unsafe { std::slice::from_raw_parts_mut(buffer.cast::<u64>().as_ptr(), words) };
        let mut ours = |count| {
            for _ in 0..if leads { REPEAT * count } else { 0 } {
                match call {
                    Call::Read => context.get(local(), array, peer)?,
                    Call::AtomicWrite => {
                        context.p(array.at(0), expected[0], peer).and(context.quiet())?
                    }
                    Call::Write => context.put(array, local(), peer).and(context.quiet())?,
                }
            }
            anyhow::Ok(())
        };
        let mut theirs = |count| plain.repeat(REPEAT * count, call, 8 * words);
        // Each side must move the data by itself. This also makes the connections.
        for trial in [&mut ours as super::timing::Trial<'_>, &mut theirs] {
            let zeros = vec![0; words];
            let [here, there] =
                if call != Call::Read { [&expected, &zeros] } else { [&zeros, &expected] };
            local().copy_from_slice(here);
            context.write(array, there)?;
            context.barrier_all()?;
            trial(1)?;
            if leads {
                ensure!(local() == expected, "{name} left wrong data here");
                verify(context, array, peer, &expected)?;
            }
            context.barrier_all()?;
        }
        let times = bench.best_together(context, [&mut ours, &mut theirs])?;
        let [ours, theirs] = times.map(|nanoseconds| nanoseconds / 1e3 / REPEAT as f64);
        let row = Row::new(name, ours, "µs")
            .beside(format!("plain {call:?} on {}", plain.provider), theirs);
        bench.add(row.target(Target::AtMost(1.15)));
        context.barrier_all()?;
    }
    Ok(())
}

/// An endpoint of its own on each PE, through which PE 0 reaches its partner's array.
struct Plain<'a> {
    context: Context<'a>,
    provider: String,
    /// Those of the local buffer and of the array. They are dropped before the endpoint.
    registrations: [Registration; 2],
    endpoint: Endpoint,
    buffer: NonNull<u8>,
    remote: Remote,
    /// How many trials have been run, and where PE 0 tells its partner that one is over.
    trials: Cell<u64>,
    finished: Var<'a, u64>,
}

impl<'a> Plain<'a> {
    fn open(
        job: &'a Job,
        array: Slice<'_, u64>,
        buffer: NonNull<u8>,
        finished: Var<'a, u64>,
    ) -> Result<Self> {
        let (context, mut options) = (job.context(), Options::default());
        // PE 0's partner is on another machine if any PE is.
        let mut ranks = vec![0; 8 * context.size()];
        let everyone = context.team_world();
        context.bootstrap(&everyone).all_gather(&job.local_rank().to_ne_bytes(), &mut ranks)?;
        options.spans_machines = ranks[8 * partner(context)..] != partner(context).to_ne_bytes();
        options.turn = job.local_rank();
        let domain = Domain::open(Provider::choose(&options).map_err(|why| anyhow!(why))?)?;
        let endpoint = Endpoint::open(&domain, context.size())?;
        let array = context.address(array, context.pe())?.ok_or(anyhow!("it needs a host heap"))?;
        // SAFETY: both have that length and outlive this, and no reference to them is live while an
        // operation is in flight.
        let register = |start, remote| unsafe {
            endpoint.register(&Region::on_host(start, LARGE), remote, None)
        };
        let registrations = [register(buffer, false)?, register(array.cast(), true)?];

        let [base, key] = [registrations[1].base(), registrations[1].key()].map(u64::to_ne_bytes);
        let mine = [&base[..], &key, &endpoint.name()?].concat();
        let mut all = vec![0; mine.len() * context.size()];
        context.bootstrap(&everyone).all_gather(&mine, &mut all)?;
        let theirs = &all[partner(context) * mine.len()..];
        let remote = Remote {
            address: u64::from_ne_bytes(theirs[..8].try_into()?),
            key: u64::from_ne_bytes(theirs[8..16].try_into()?),
            peer: endpoint.insert(&Name::try_from(&theirs[16..])?)?,
        };
        let (provider, trials) = (domain.provider().name().to_owned(), Cell::new(0));
        Ok(Self { context, provider, registrations, endpoint, buffer, remote, trials, finished })
    }

    /// PE 0 does `count` writes or reads, and waits for the delivery of each. Its partner polls.
    fn repeat(&self, count: u64, call: Call, len: usize) -> Result<()> {
        let Self { context, finished, .. } = *self;
        self.trials.set(self.trials.get() + 1);
        if context.pe() == 0 {
            (0..count).try_for_each(|_| self.complete_one(call, len))?;
            context.p(finished, self.trials.get(), partner(context))?;
        }
        while context.pe() == partner(context)
            && context.g(finished, context.pe())? < self.trials.get()
        {
            (0..4096).try_for_each(|_| self.endpoint.poll(|_, _| ()))?;
            context.progress()?;
        }
        Ok(())
    }

    fn complete_one(&self, call: Call, len: usize) -> Result<()> {
        let (mut scratch, mut outcome) = (raw::Context::default(), None);
        let (buffer, descriptor) = (self.buffer, self.registrations[0].descriptor());
        let local = Local { buffer, descriptor, context: NonNull::from(&mut scratch) };
        // SAFETY: this waits for the completion. After an error the endpoint is never polled again.
        let post = || unsafe {
            match call {
                Call::AtomicWrite => self.endpoint.store(local, self.remote),
                _ => self.endpoint.transfer(call == Call::Write, local, self.remote, len),
            }
        };
        while !post()? {
            self.endpoint.poll(|_, _| ())?;
        }
        while outcome.is_none() {
            self.endpoint.poll(|_, ended| outcome = Some(ended))?;
        }
        Ok(outcome.unwrap_or(Ok(()))?)
    }
}
