//! Checking and launching the calls of low-latency mode.

use std::ffi::c_void;

use farput::gpu::LinkKind;
use farput::{Error, Result};

use crate::abi::{self, Group, LowLatencyCombineCall, LowLatencyDispatchCall, MOST_STEPS, Tokens};
use crate::abi::{Divisor, MOST_EXPERTS};
use crate::arguments::{self, arrays, at_most};
use crate::buffer::{Launch, Progress};
use crate::sizes::{CombineMessage, DispatchMessage};
use crate::{Address, Buffer, Format, LowLatencyCombine, LowLatencyDispatch, Pending, Shape};
use crate::{kernels, locked};

impl Buffer<'_> {
    /// Queues a whole dispatch.
    ///
    /// # Safety
    ///
    /// See [the type](Self#safety-of-the-calls).
    pub unsafe fn low_latency_dispatch(
        &self,
        call: &LowLatencyDispatch,
        stream: *mut c_void,
    ) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.exchange(&mut locked(&self.progress), self.dispatch_launch(call)?, stream) }
    }

    /// Queues only its sending, which waits for no rank. Other kernels may run while the tokens
    /// travel, and may overwrite `x`. The outputs are valid after [`receive`](Self::receive).
    ///
    /// # Safety
    ///
    /// See [the type](Self#safety-of-the-calls).
    pub unsafe fn send_dispatch(
        &self,
        call: &LowLatencyDispatch,
        stream: *mut c_void,
    ) -> Result<Pending> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.send(&mut locked(&self.progress), self.dispatch_launch(call)?, stream) }
    }

    /// Queues a whole combine.
    ///
    /// # Safety
    ///
    /// See [the type](Self#safety-of-the-calls). The handle is one that a dispatch has written.
    pub unsafe fn low_latency_combine(
        &self,
        call: &LowLatencyCombine,
        stream: *mut c_void,
    ) -> Result<()> {
        let mut progress = locked(&self.progress);
        let launch = self.combine_launch(&progress, call, false)?;
        // SAFETY: the caller's promise is passed on.
        unsafe { self.exchange(&mut progress, launch, stream) }.map(|()| progress.combines += 1)
    }

    /// Queues only its sending. Later kernels may overwrite `rows`, unless that is a combine buffer.
    /// The result is valid after [`receive`](Self::receive).
    ///
    /// It waits for no rank if all GPUs map each other and the shape fits a combine buffer. Otherwise
    /// it waits for the other ranks' weights, so that each token's rows can travel as one sum.
    ///
    /// # Safety
    ///
    /// As for [`low_latency_combine`](Self::low_latency_combine).
    pub unsafe fn send_combine(
        &self,
        call: &LowLatencyCombine,
        stream: *mut c_void,
    ) -> Result<Pending> {
        let mut progress = locked(&self.progress);
        let launch = self.combine_launch(&progress, call, true)?;
        // SAFETY: the caller's promise is passed on.
        unsafe { self.send(&mut progress, launch, stream) }.inspect(|_| progress.combines += 1)
    }

    /// Where experts may write their `bf16 [L, R * M, H]` for the next combine, so that mapped ranks
    /// read the rows in place. It is free again when that combine has been received.
    pub fn next_combine_buffer(&self, shape: Shape) -> Result<Address> {
        shape.check(self.size())?;
        self.combine_buffer(&locked(&self.progress), shape)
    }

    fn combine_buffer(&self, progress: &Progress, shape: Shape) -> Result<Address> {
        let (need, limit) =
            (shape.expert_rows_bytes() as u64, self.memory.combine_buffer_bytes as u64);
        if need > limit {
            let remedy = "make the buffer larger, with the sizes for this call's shapes";
            return Err(Error::Limit { what: "bytes of a combine buffer", need, limit, remedy });
        }
        Ok(self.raw().0 + progress.combines % 2 * limit)
    }

    fn is_all_mapped(&self) -> bool {
        self.memory.links.slowest() == LinkKind::Device
    }

    fn tokens(&self, shape: Shape, count: usize, top_k: usize, arrays: [u64; 2]) -> Result<Tokens> {
        shape.check(self.size())?;
        let remedy = "send fewer, or raise the most tokens that a rank may send";
        let [choices, handle] = arrays;
        arguments::arrays(&[(choices, 8, count > 0), (handle, 4, true)])?;
        let (top_k, local_experts) = (arguments::top_k(top_k, 1)?, shape.experts / self.size());
        Ok(Tokens {
            choices,
            handle,
            by_top_k: Divisor::new(top_k as usize),
            by_local_experts: Divisor::new(local_experts),
            count: at_most(count, shape.max_tokens, "tokens in one call", remedy)?,
            most: shape.max_tokens as u32,
            hidden: shape.hidden as u32,
            top_k,
            experts: shape.experts as u32,
            local_experts: local_experts as u32,
        })
    }

    /// Cuts each stripe into steps: one between mapped GPUs, and otherwise short ones.
    fn in_steps(&self, group: Group, shape: Shape, row_bytes: usize) -> Group {
        const STEP_BYTES: usize = 8 << 10;
        let all = shape.max_tokens.div_ceil(group.stripes as usize);
        let short = (STEP_BYTES / row_bytes).max(all.div_ceil(MOST_STEPS));

        Group { step_tokens: if self.is_all_mapped() { all } else { short } as u32, ..group }
    }

    fn dispatch_launch(&self, call: &LowLatencyDispatch) -> Result<Launch> {
        let LowLatencyDispatch { shape, format, top_k, .. } = *call;
        let tokens = self.tokens(shape, call.tokens, top_k, [call.choices, call.handle])?;
        let is_cast = format != Format::Bf16;
        arrays(&[
            (call.x, 16, call.tokens > 0),
            (call.rows, 16, true),
            (call.scales, 4, is_cast),
            (call.counts, 4, true),
            (call.source_tokens, 4, true),
            (call.source_ranges, 8, true),
            (call.total_counts, 4, false),
            (call.wait_cycles, 8, false),
        ])?;
        // These blocks have no stripe. The first places the rows, and all of them write scales.
        let gathers_scales = is_cast && self.multiprocessors() > 1 && self.is_all_mapped();
        let helpers = match self.multiprocessors() {
            1 => 0,
            blocks if gathers_scales => (blocks / 10).max(1),
            _ => 1,
        };
        let stripes =
            (self.multiprocessors() - helpers).min(self.useful_stripes()).min(shape.max_tokens);

        let message = DispatchMessage::new(shape, format, top_k, gathers_scales);
        self.check_room(message.end)?;
        let [counts_at, routes_at, lists_at, rows_at] =
            message.parts.map(|offset| (self.memory.message_at + offset) as u64);
        let group = self.group(stripes, (kernels::LOW_LATENCY_DISPATCH, shape, format, top_k));
        let group = self.in_steps(group, shape, message.row_stride);
        let call = LowLatencyDispatchCall {
            group: Group { wait_cycles: call.wait_cycles, ..group },
            tokens,
            x: call.x,
            rows: call.rows,
            scales: call.scales,
            counts: call.counts,
            source_tokens: call.source_tokens,
            source_ranges: call.source_ranges,
            total_counts: call.total_counts,
            counts_at,
            routes_at,
            lists_at,
            rows_at,
            row_stride: message.row_stride as u64,
            row_bytes: message.row_bytes as u32,
            scale_words: format.scale_words(shape.hidden) as u32,
            format: match format {
                Format::Bf16 => abi::BF16,
                Format::Fp8 => abi::FP8,
                Format::Fp8PowerOfTwo => abi::FP8_POWER_OF_TWO,
                Format::Fp8Ue8m0 => abi::FP8_UE8M0,
            } as u32,
            gathers_scales: gathers_scales.into(),
            // A word of shared memory has a bit for each of 32 tokens, and each expert has up to 16 words.
            tile: 32 * (MOST_EXPERTS / shape.experts).min(16) as u32,
            place_bits: (self.size() * shape.max_tokens).next_power_of_two().ilog2(),
        };
        Ok(Launch::new(kernels::LOW_LATENCY_DISPATCH, helpers + stripes, &call).overlapping())
    }

    fn combine_launch(
        &self,
        progress: &Progress,
        call: &LowLatencyCombine,
        only_sends: bool,
    ) -> Result<Launch> {
        let LowLatencyCombine { shape, top_k, .. } = *call;
        let tokens = self.tokens(shape, call.tokens, top_k, [call.choices, call.handle])?;
        arrays(&[
            (call.rows, 16, true),
            (call.weights, 4, call.tokens > 0),
            (call.combined, 16, call.tokens > 0),
            (call.wait_cycles, 8, false),
        ])?;
        let message = CombineMessage::new(shape, top_k);
        self.check_room(message.end)?;
        let [weights_at, numbers_at, sums_at] =
            message.parts.map(|offset| (self.memory.message_at + offset) as u64);
        let lends = |&buffer: &u64| self.is_all_mapped() && (only_sends || buffer == call.rows);
        let stripes = self.multiprocessors().min(self.useful_stripes()).min(shape.max_tokens);
        let group = self.group(stripes, (kernels::LOW_LATENCY_COMBINE, shape, top_k));
        let group = self.in_steps(group, shape, 2 * shape.hidden);
        // With so few tokens, a second meeting for the weights would cost more than the sums save.
        let few_tokens = (32 / self.size()).min(8).min(shape.max_tokens / top_k);
        let call = LowLatencyCombineCall {
            few_tokens: if self.is_all_mapped() { few_tokens as u32 } else { 0 },
            // Slices are whole sectors of the cache.
            slice_vectors: (shape.hidden / 8).div_ceil(stripes).next_multiple_of(2) as u32,
            group: Group { wait_cycles: call.wait_cycles, ..group },
            tokens,
            rows: call.rows,
            weights: call.weights,
            combined: call.combined,
            lent: self.combine_buffer(progress, shape).ok().filter(lends).unwrap_or(0),
            buffer_bytes: self.memory.combine_buffer_bytes as u64,
            weights_at,
            numbers_at,
            sums_at,
            buffer: (progress.combines % 2) as u32,
            stripe_tokens: shape.max_tokens.div_ceil(stripes) as u32,
        };
        Ok(Launch::new(kernels::LOW_LATENCY_COMBINE, stripes, &call).overlapping())
    }
}
