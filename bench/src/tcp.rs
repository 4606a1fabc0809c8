//! The TCP transport on loopback, beside a bare socket and beside MPI over TCP.

use std::hint::spin_loop;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::atomic::Ordering::Acquire;

use anyhow::{Context as _, Result, ensure};
use farput::{Backend, Builder, Compare, Context, Job, Slice};

use super::pair::{pattern, verify, words};
use super::report::{Row, Target};
use super::{Bench, cores};

const LARGE: usize = 4 << 20;
/// Small puts go round this many words.
const SLOTS: usize = 64;
/// Each round does this many times its count, so that the barrier which ends it weighs little.
const REPEAT: u64 = 4;
/// And a stream of small puts this many times more.
const STREAM: u64 = 64;
const ROUND_TRIP: &str = "bare socket's round trip";

pub fn run(bench: &mut Bench) -> Result<()> {
    let mpi_rates = mpi_rates(bench).inspect_err(|why| bench.skip(format!("ro-mpi: {why:#}"))).ok();
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let sockets = [TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0];
    for socket in &sockets {
        socket.set_nodelay(true)?;
        socket.set_nonblocking(true)?;
    }
    let builder = Builder::new().backend(Backend::Tcp).shared_memory(false).heap_size(2 * LARGE);
    let rows = builder.spawn(2, |job: &Job| {
        let context = job.context();
        let _bound = cores::bind(bench.core(context.pe()))?;
        let array = context.alloc_aligned::<u64>(LARGE / 8, 4096)?;
        let bare = Bare(&sockets[context.pe()]);
        let pair = Pair { bench, context, array: (&array).into(), bare };
        anyhow::Ok([pair.latency()?, pair.small_puts(mpi_rates)?, pair.bandwidth()?].concat())
    })?;
    rows[0].iter().for_each(|row| bench.add(row.clone()));
    Ok(())
}

/// The rates of 8-byte `p` and `put` that the section `rate` finds over Open MPI's TCP, in M/s.
fn mpi_rates(bench: &Bench) -> Result<[f64; 2]> {
    #[cfg(feature = "ro-mpi")]
    let library = farput::mpi::library_version();
    #[cfg(not(feature = "ro-mpi"))]
    let library = String::new();
    ensure!(library.starts_with("Open MPI v4"), "it needs the feature \"ro-mpi\" and Open MPI 4");
    let mut command = crate::launch::run_own_executable(2, &["--backend", "ro-mpi"])?;
    command.args(["bench", "--json", "rate"]).args(bench.quick.then_some("--quick"));
    let choices =
        [("pml", "ob1"), ("btl", "tcp,self"), ("btl_tcp_if_include", "lo"), ("osc", "pt2pt")];
    command.envs(choices.map(|(name, value)| (format!("OMPI_MCA_{name}"), value)));
    let output = command.env("FARPUT_SHARED_MEMORY", "off").output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    let report: serde_json::Value = serde_json::from_slice(&output.stdout)?;
    let rows = report["sections"][0]["rows"].as_array().context("its report has no rows")?;
    let rate = |name: &str| {
        let row = rows.iter().find(|row| row["name"] == name);
        row.and_then(|row| row["value"].as_f64()).with_context(|| format!("no row \"{name}\""))
    };
    Ok([rate("p, 8 bytes")?, rate(&format!("put, {}", farput::command::show_size(8)))?])
}

/// One end of a plain connection, which is polled and never slept on.
#[derive(Clone, Copy)]
struct Bare<'a>(&'a TcpStream);

impl Bare<'_> {
    /// Calls `transfer` with the count so far, until it has moved `len` bytes.
    fn poll(len: usize, mut transfer: impl FnMut(usize) -> io::Result<usize>) -> Result<()> {
        let (mut moved, mut misses) = (0, 0_u32);
        while moved < len {
            match transfer(moved) {
                Ok(0) => anyhow::bail!("the bare socket was closed"),
                Ok(more) => moved += more,
                Err(error) if error.kind() == ErrorKind::WouldBlock => misses += 1,
                Err(error) => return Err(error.into()),
            }
            // The other end may need this very core.
            if misses == 1024 {
                misses = 0;
                std::thread::yield_now();
            }
        }
        Ok(())
    }

    fn send(mut self, bytes: &[u8]) -> Result<()> {
        Self::poll(bytes.len(), |moved| self.0.write(&bytes[moved..]))
    }

    fn receive(mut self, bytes: &mut [u8]) -> Result<()> {
        Self::poll(bytes.len(), |moved| self.0.read(&mut bytes[moved..]))
    }
}

/// PE 0 acts on PE 1's array.
struct Pair<'a> {
    bench: &'a Bench,
    context: Context<'a>,
    array: Slice<'a, u64>,
    bare: Bare<'a>,
}

impl Pair<'_> {
    fn leads(&self) -> bool {
        self.context.pe() == 0
    }

    /// The nanoseconds of one operation of each, which both PEs call with the same count.
    fn time(
        &self,
        mut ours: impl FnMut(u64) -> Result<()>,
        mut bare: impl FnMut(u64) -> Result<()>,
    ) -> Result<[f64; 2]> {
        let mut ours =
            |count| ours(REPEAT * count).and_then(|()| Ok(self.context.barrier_all()?));
        let mut bare = |count| bare(REPEAT * count);
        let times = self.bench.best_together(self.context, [&mut ours, &mut bare])?;
        Ok(times.map(|time| time / REPEAT as f64))
    }

    /// A trial in which PE 0 calls `each` with the numbers below the count, and PE 1 only waits.
    fn on_pe_0(&self, mut each: impl FnMut(u64) -> Result<()>) -> impl FnMut(u64) -> Result<()> {
        let leads = self.leads();
        move |count| (0..if leads { count } else { 0 }).try_for_each(&mut each)
    }

    fn round_trips(&self, count: u64) -> Result<()> {
        let mut word = [0; 8];
        for nth in (0..count).map(u64::to_ne_bytes) {
            self.leads().then(|| self.bare.send(&nth)).transpose()?;
            self.bare.receive(&mut word)?;
            ensure!(word == nth, "the bare socket gave a wrong word");
            (!self.leads()).then(|| self.bare.send(&word)).transpose()?;
        }
        Ok(())
    }

    fn latency(&self) -> Result<Vec<Row>> {
        let Self { context, array, .. } = *self;
        let (word, counter, ball, stop) = (array.at(0), array.at(1), array.at(2), array.at(3));
        context.write(array, &[0; 4])?;
        context.barrier_all()?;
        let mut rows = Vec::new();
        let mut add = |name: &str, target, ours: &mut dyn FnMut(u64) -> Result<()>| {
            let [ours, bare] = self.time(ours, |count| self.round_trips(count))?.map(|ns| ns / 1e3);
            rows.push(Row::new(name, ours, "µs").beside(ROUND_TRIP, bare).target(target));
            anyhow::Ok(())
        };
        let target = Some(Target::AtMost(1.25));
        let put = |_| Ok(context.put(array, &[7], 1).and_then(|()| context.quiet())?);
        add("put and quiet, 8 bytes", target, &mut self.on_pe_0(put))?;
        let get = |_| {
            ensure!(context.g(word, 1)? == 7, "a get gave a wrong value");
            Ok(())
        };
        add("get, 8 bytes", target, &mut self.on_pe_0(get))?;
        let mut expected = 0..;
        let fetch_add = |_| {
            ensure!(
                Some(context.fetch_add(counter, 1, 1)?) == expected.next(),
                "a wrong fetch-add"
            );
            Ok(())
        };
        add("fetch-add", target, &mut self.on_pe_0(fetch_add))?;
        add("barrier", target, &mut |count| {
            Ok((0..count).try_for_each(|_| context.barrier_all())?)
        })?;

        let mut trips = 1..;
        add("ping-pong of p and wait", None, &mut |count| {
            for trip in trips.by_ref().take(count as usize) {
                self.leads().then(|| context.p(ball, trip, 1)).transpose()?;
                context.wait_until(ball, Compare::Eq, trip)?;
                (!self.leads()).then(|| context.p(ball, trip, 0)).transpose()?;
            }
            Ok(())
        })?;
        let (own, mut rounds) =
            (words(context, array, context.pe())?.context("no host heap")?, 1..);
        add("get from a PE that computes", None, &mut |count| {
            let round = rounds.next().unwrap_or_default();
            self.on_pe_0(get)(count)?;
            self.leads().then(|| context.p(stop, round, 1)).transpose()?;
            while !self.leads() && own[3].load(Acquire) != round {
                spin_loop();
            }
            Ok(())
        })?;
        Ok(rows)
    }

    fn small_puts(&self, mpi_rates: Option<[f64; 2]>) -> Result<Vec<Row>> {
        let Self { context, array, .. } = *self;
        let slot = |nth: u64| nth as usize % SLOTS;
        let p = self.stream(|nth| Ok(context.p(array.at(slot(nth)), nth, 1)?))?;
        let put = self.stream(|nth| Ok(context.put(array.slice(slot(nth)..)?, &[nth], 1)?))?;
        let row = |nth: usize, (name, rate)| {
            let row = Row::new(format!("stream of {name}, 8 bytes"), rate, "M/s");
            row.beside("ro-mpi over TCP", mpi_rates.map(|rates| rates[nth]))
                .target(Target::AtLeast(3.0))
        };
        Ok(vec![row(0, ("p", p)), row(1, ("put", put))])
    }

    /// How many million times a second PE 0 can call `put`, which writes its number to its slot.
    fn stream(&self, put: impl Fn(u64) -> Result<()> + Copy) -> Result<f64> {
        let context = self.context;
        let mut puts = |count| {
            self.on_pe_0(put)(STREAM * REPEAT * count)?;
            Ok(context.barrier_all()?)
        };
        let [time] = self.bench.best_together(context, [&mut puts])?;
        context.write(self.array, &[u64::MAX; SLOTS])?;
        context.barrier_all()?;
        self.on_pe_0(put)(SLOTS as u64)?;
        self.check(&Vec::from_iter(0..SLOTS as u64))?;
        Ok(1e3 * (STREAM * REPEAT) as f64 / time)
    }

    fn check(&self, expected: &[u64]) -> Result<()> {
        self.context.barrier_all()?;
        verify(self.context, self.array, 1, expected)?;
        Ok(self.context.barrier_all()?)
    }

    fn bandwidth(&self) -> Result<Vec<Row>> {
        let Self { context, array, bare, .. } = *self;
        let (data, mut fetched) = (pattern(4, LARGE / 8), vec![0; LARGE / 8]);
        let mut bytes = vec![u8::from(self.leads()); LARGE];
        let mut stream = |count| {
            for _ in 0..count {
                if self.leads() { bare.send(&bytes) } else { bare.receive(&mut bytes) }?;
            }
            ensure!(bytes[LARGE - 1] == 1, "the bare socket gave a wrong byte");
            self.round_trips(1)
        };
        let put = self.time(self.on_pe_0(|_| Ok(context.put(array, &data, 1)?)), &mut stream)?;
        self.check(&data)?;
        let get = self.time(self.on_pe_0(|_| Ok(context.get(&mut fetched, array, 1)?)), stream)?;
        ensure!(!self.leads() || fetched == data, "a get gave wrong data");
        let row = |name, times: [f64; 2]| {
            let [ours, bare] = times.map(|time| LARGE as f64 / time);
            Row::new(name, ours, "GB/s").beside("bare socket's stream", bare)
        };
        Ok(vec![row("put, 4 MiB", put).target(Target::AtLeast(0.9)), row("get, 4 MiB", get)])
    }
}
