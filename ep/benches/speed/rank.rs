//! One PE's memory, tokens and clock.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use bytemuck::Pod;
use cudarc::driver::sys::{self, CUstreamCaptureMode};
use farput::gpu::cuda::{Cuda, Program, Stream};
use farput::gpu::{self, Platform};
use farput::{Bootstrap, Job, bf16};
use farput_ep::{Address, Buffer};
use fastrand::Rng;

use crate::Case;

pub struct Rank<'a> {
    pub job: &'a Job,
    pub case: &'a Case,
    pub buffer: Buffer<'a>,
    pub gpu: Arc<Cuda>,
    pub floor: &'a Program,
    pub stream: Stream,
    /// PEs that share a GPU cannot allocate while kernels wait, so all arrays are cut from this.
    pub arena: gpu::Buffer<u8>,
    pub used: Cell<usize>,
    /// Pinned memory for the floor of calls that cross the bus, with room for `2 * R` rows a token.
    pub pinned: Address,
}

/// For each of a PE's tokens, the rows that the floor reads and those that it writes.
pub type Moves = Vec<(Vec<Address>, Vec<Address>)>;

impl Rank<'_> {
    pub fn stream(&self) -> *mut c_void {
        self.stream.as_raw()
    }

    pub fn array<T>(&self, len: usize) -> Address {
        let bytes = (len * size_of::<T>()).next_multiple_of(256);
        let start = self.used.replace(self.used.get() + bytes);
        assert!(start + bytes <= self.arena.len(), "the arena is full");
        self.arena.address() + start as u64
    }

    pub fn input<T: Pod>(&self, data: &[T]) -> Result<Address> {
        let array = self.array::<T>(data.len());
        // SAFETY: the array is as long as `data`.
        unsafe { self.gpu.upload(array, NonNull::from(data).cast(), size_of_val(data)) }?;
        Ok(array)
    }

    pub fn read<T: Pod>(&self, from: Address, len: usize) -> Result<Vec<T>> {
        let mut data = vec![T::zeroed(); len];
        let (bytes, to) = (size_of_val(&data[..]), NonNull::from(&mut data[..]).cast());
        // SAFETY: callers read only within their arrays.
        unsafe { self.gpu.download(to, from, bytes) }?;
        Ok(data)
    }

    /// Every PE's address. They are threads, so each can use them all.
    pub fn everyones(&self, own: Address) -> Result<Vec<Address>> {
        let (pe, mut all) = (self.job.context(), vec![0; self.case.pes]);
        pe.bootstrap(&pe.team_world())
            .all_gather(&own.to_ne_bytes(), bytemuck::cast_slice_mut(&mut all))?;
        Ok(all)
    }

    /// A token of any PE. Its values are whole numbers that FP8 holds exactly at a scale of 1.
    pub fn token(&self, pe: usize, token: usize) -> Vec<bf16> {
        let mut random = Rng::with_seed((pe << 32 | token) as u64);
        let values: [bf16; 16] = std::array::from_fn(|nth| bf16::from_f32(nth as f32));
        let value = |nth| {
            if nth % 128 == 0 {
                const { bf16::from_f32_const(448.0) }
            } else {
                values[random.usize(..16)]
            }
        };
        (0..self.case.hidden).map(value).collect()
    }

    pub fn own_tokens(&self) -> Result<Address> {
        let tokens = (0..self.case.tokens).map(|token| self.token(self.buffer.rank(), token));
        self.input(&tokens.collect::<Vec<_>>().concat())
    }

    /// Checks some of the combined tokens, each of which must be `factor(token)` times its input.
    pub fn verify_sums(&self, combined: Address, factor: impl Fn(usize) -> f32) -> Result<()> {
        for token in (0..self.case.tokens).step_by(self.case.tokens.div_ceil(37)) {
            let got = self
                .read::<bf16>(combined + (2 * token * self.case.hidden) as u64, self.case.hidden)?;
            let factor = factor(token);
            let is_close = |(got, x): (&bf16, bf16)| {
                (got.to_f32() - factor * x.to_f32()).abs() <= got.to_f32() / 100.0
            };
            ensure!(
                got.iter().zip(self.token(self.buffer.rank(), token)).all(is_close),
                "token {token} is wrong"
            );
        }
        Ok(())
    }

    /// The microseconds of `call`, when all PEs replay a graph of many. It is the median of 3 rounds.
    pub fn time(&self, call: impl Fn() -> farput::Result<()>) -> Result<f64> {
        let bytes = self.case.pes * self.case.tokens * self.case.hidden;
        let bytes = if self.case.is_mapped() { bytes } else { 16 * bytes };
        let calls = ((1 << 30) / bytes).clamp(4, 200) & !1;
        let (stream, mut graph, mut runnable) = (self.stream().cast(), 0 as _, 0 as _);
        let mut rounds = [0.0; 3];
        // SAFETY: the stream is this GPU's, each call fills the handle that the next takes, and the
        // graph is destroyed only after all PEs' kernels have ended.
        unsafe {
            let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
            self.job.context().barrier_all()?;
            sys::cuStreamBeginCapture_v2(stream, mode).result()?;
            (0..calls).try_for_each(|_| call())?;
            sys::cuStreamEndCapture(stream, &mut graph).result()?;
            sys::cuGraphInstantiateWithFlags(&mut runnable, graph, 0).result()?;
            sys::cuGraphUpload(runnable, stream).result()?;
            self.stream.synchronize()?;
            for round in &mut rounds {
                self.job.context().barrier_all()?;
                // The first replay hides the time that the PEs take to launch.
                sys::cuGraphLaunch(runnable, stream).result()?;
                let start = record(stream)?;
                sys::cuGraphLaunch(runnable, stream).result()?;
                let end = record(stream)?;
                self.stream.synchronize()?;
                self.buffer.check()?;
                *round = f64::from(cudarc::driver::result::event::elapsed(start, end)?) * 1e3
                    / calls as f64;
            }
            self.job.context().barrier_all()?;
            sys::cuGraphExecDestroy(runnable).result()?;
            sys::cuGraphDestroy(graph).result()?;
        }
        rounds.sort_by(f64::total_cmp);
        Ok(rounds[1])
    }

    /// The microseconds of `floor.cu`, which reads `shrink` times the `bytes` that it writes, and those
    /// that the bus needs in its busier direction. Unless GPUs are mapped, `moves` give way to the
    /// reads and writes that must cross the bus, with no wait between them.
    pub fn time_floor(
        &self,
        moves: &Moves,
        bytes: usize,
        shrink: usize,
        is_combine: bool,
    ) -> Result<[f64; 2]> {
        if self.case.is_mapped() {
            return Ok([self.time_moves(moves, bytes, shrink)?, f64::NAN]);
        }
        let (own, pes) = (self.buffer.rank(), self.case.pes);
        let of_token = |(token, choices): (usize, &Vec<i64>)| {
            let others = self.case.pes_of(choices).into_iter().filter(|&pe| pe != own).count();
            let rows = |first: usize, count: usize| {
                (0..count)
                    .map(|nth| self.pinned + ((2 * token * pes + first + nth) * bytes) as u64)
                    .collect()
            };
            (rows(0, others), rows(pes, if is_combine { others } else { 1 }))
        };
        let moves = self.case.choices(own).iter().enumerate().map(of_token).collect();
        Ok([
            self.time_moves(&moves, bytes, 1)?,
            (self.case.crossings() * bytes) as f64 / self.case.bus_bytes_per_us,
        ])
    }

    fn time_moves(&self, moves: &Moves, bytes: usize, shrink: usize) -> Result<f64> {
        let top_k = self.case.top_k;
        let padded =
            |list: &Vec<Address>| (0..top_k).map(|k| list.get(k).copied().unwrap_or(0)).collect();
        let lists: Vec<Vec<Address>> =
            moves.iter().flat_map(|(from, to)| [padded(from), padded(to)]).collect();
        let (addresses, blocks) = (self.input(&lists.concat())?, self.buffer.multiprocessors());
        let counter = self.everyones(self.input(&[0_u64])?)?[0];
        let numbers =
            [moves.len(), top_k, bytes / 16, shrink, blocks * self.case.pes].map(|n| n as u64);
        let floor = [&[addresses, counter][..], &numbers].concat();
        let (grid, arguments) = ((blocks as u32, 1024), [bytemuck::cast_slice(&floor)]);
        // SAFETY: these are the kernel's arguments, and each address is that of a row.
        self.time(|| unsafe { self.stream.launch(self.floor, "floor_of_copies", grid, &arguments) })
    }
}

/// # Safety
///
/// The stream is the current GPU's.
unsafe fn record(stream: sys::CUstream) -> Result<sys::CUevent> {
    let event = cudarc::driver::result::event::create(sys::CUevent_flags::CU_EVENT_DEFAULT)?;
    // SAFETY: the event is new, and the caller vouches for the stream.
    unsafe { sys::cuEventRecord(event, stream) }.result()?;
    Ok(event)
}

/// The bytes that the bus carries in a microsecond, by the driver's copies in the faster direction.
pub fn bus_speed(gpu: &Arc<Cuda>) -> Result<f64> {
    const BYTES: usize = 64 << 20;
    let platform: Arc<dyn Platform> = gpu.clone();
    let (device, host) =
        (gpu::Buffer::<u8>::zeroed(&platform, BYTES)?, gpu.allocate_pinned(BYTES)?);
    let (on_device, on_host, mut best) =
        (device.address(), host.host.expect("it is pinned"), 0.0_f64);
    // SAFETY: both arrays are that long, and nothing else uses them.
    unsafe {
        for round in 0..6 {
            let start = Instant::now();
            match round % 2 {
                0 => gpu.upload(on_device, on_host, BYTES)?,
                _ => gpu.download(on_host, on_device, BYTES)?,
            }
            best = best.max(BYTES as f64 / start.elapsed().as_secs_f64() / 1e6);
        }
        gpu.free_pinned(host);
    }
    Ok(best)
}
