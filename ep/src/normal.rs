//! Checking and launching the calls of normal mode.

use std::ffi::c_void;
use std::hash::Hash;
use std::time::{Duration, Instant};

use farput::farput_core::checks::require;
use farput::gpu::LinkKind;
use farput::{Awaited, Error, Result};

use crate::abi::{CombineCall, DispatchCall, Group, LayoutCall, PlanCall, RouteArguments};
use crate::abi::{RING_STEPS, STEP_ROWS};
use crate::arguments::{self, MOST_ROW_BYTES, arrays, at_most};
use crate::buffer::Launch;
use crate::sizes::{ALIGN, normal_stride};
use crate::{Buffer, Combine, Counts, Dispatch, Layout, Plan, Route, kernels, locked};

/// A step's tokens are bits of one word.
const MOST_STEP_TOKENS: usize = 32;

fn check_row(bytes: usize) -> Result<u32> {
    let rule = "a row must be a multiple of 16 bytes long, and not empty";
    require(bytes > 0 && bytes.is_multiple_of(16), rule)?;
    at_most(bytes, MOST_ROW_BYTES, "bytes in a row", "use a smaller hidden size")
}

impl Buffer<'_> {
    /// Queues the counting of this rank's tokens.
    ///
    /// # Safety
    ///
    /// See [the type](Self#safety-of-the-calls).
    pub unsafe fn layout(&self, call: &Layout, stream: *mut c_void) -> Result<()> {
        arrays(&[
            (call.choices, 8, call.tokens > 0),
            (call.tokens_per_rank, 4, true),
            (call.tokens_per_expert, 4, true),
            (call.token_in_rank, 1, call.tokens > 0),
        ])?;
        let call = LayoutCall {
            group: self.group(1, ()),
            choices: call.choices,
            tokens_per_rank: call.tokens_per_rank,
            tokens_per_expert: call.tokens_per_expert,
            token_in_rank: call.token_in_rank,
            tokens: self.check_tokens(call.tokens)?,
            top_k: arguments::top_k(call.top_k, 1)?,
            experts: arguments::experts(call.experts, self.size())?,
            spare: 0,
        };
        // SAFETY: the caller's promise is passed on.
        unsafe { self.enqueue(&Launch::new(kernels::LAYOUT, 1, &call), stream) }
    }

    /// The 4-byte words of a [`Plan`]'s handle.
    pub fn route_words(&self) -> usize {
        self.size() * (self.multiprocessors() + 1) + 1
    }

    /// The route that [`plan`](Self::plan) returns for this call, for those who cannot keep that. It
    /// queues nothing, and ignores the counts and the prefix.
    pub fn route(&self, call: &Plan) -> Result<Route> {
        let Plan { tokens, experts, token_in_rank, handle, .. } = *call;
        self.check_tokens(tokens)?;
        arguments::experts(experts, self.size())?;
        check_row(call.row_bytes)?;
        arrays(&[(token_in_rank, 1, tokens > 0), (handle, 4, true)])?;
        let ring = RING_STEPS * normal_stride(call.row_bytes);
        self.check_room(ring)?;
        let budget = if call.multiprocessors == 0 { usize::MAX } else { call.multiprocessors };
        let stripes = budget.min(self.multiprocessors()).min(self.useful_stripes());
        let stripes = stripes.min(self.memory.message_bytes / ring);
        Ok(Route { tokens, experts, stripes, token_in_rank, handle })
    }

    /// Queues the exchange of counts. [`counts`](Self::counts) then tells the host.
    ///
    /// # Safety
    ///
    /// See [the type](Self#safety-of-the-calls).
    pub unsafe fn plan(&self, call: &Plan, stream: *mut c_void) -> Result<Route> {
        let route = self.route(call)?;
        let counts = [call.tokens_per_rank, call.tokens_per_expert, call.rank_prefix];
        arrays(&counts.map(|address| (address, 4, true)))?;
        let local_experts = route.experts / self.size();
        self.check_room(4 * (1 + self.size() + local_experts))?;
        let mut progress = locked(&self.progress);
        let call = PlanCall {
            group: self.group(route.stripes, (kernels::PLAN, route.experts)),
            tokens_per_rank: call.tokens_per_rank,
            tokens_per_expert: call.tokens_per_expert,
            token_in_rank: route.token_in_rank,
            rank_prefix: call.rank_prefix,
            handle: route.handle,
            counts_at: self.memory.message_at as u64,
            number: progress.plans + 1,
            tokens: route.tokens as u32,
            experts: route.experts as u32,
        };
        let launch = Launch::new(kernels::PLAN, route.stripes, &call);
        // SAFETY: the caller's promise is passed on.
        unsafe { self.exchange(&mut progress, launch, stream) }?;
        (progress.plans, progress.planned_experts) = (call.number, local_experts);
        Ok(route)
    }

    /// Waits for the kernel of the last [`plan`](Self::plan), which must not have been captured in a
    /// graph. Then it does a [`check`](Self::check), and returns how many rows will come.
    pub fn counts(&self) -> Result<Counts> {
        /// Ranks usually come within this time, during which it does not sleep.
        const SPIN: Duration = Duration::from_millis(2);
        /// How often it looks for a fault that keeps the kernel from ever running.
        const LOOK: Duration = Duration::from_millis(500);
        let (start, mut next_look) = (Instant::now(), LOOK);
        loop {
            let progress = locked(&self.progress);
            require(progress.plans > 0, "counts are those of a plan, so make one first")?;
            if let Some(counts) = self.report.0.counts(progress.plans, progress.planned_experts) {
                return self.check().map(|()| counts);
            }
            drop(progress);
            // The kernel's own waits end sooner, so it has not started.
            let is_late = start.elapsed() / 4 > self.timeout().max(Duration::from_secs(20));
            if is_late || farput::command::is_interrupted() {
                return Err(Error::Timeout { awaited: Awaited::Kernel, after: start.elapsed() });
            }
            if start.elapsed() > next_look {
                self.memory.check_gpu()?;
                next_look += LOOK;
            }
            match start.elapsed() < SPIN {
                true => std::thread::yield_now(),
                false => std::thread::sleep(SPIN / 40),
            }
        }
    }

    /// Queues the sending of rows along a route.
    ///
    /// # Safety
    ///
    /// See [the type](Self#safety-of-the-calls). The route has been planned on this buffer.
    pub unsafe fn dispatch(
        &self,
        route: &Route,
        call: &Dispatch,
        stream: *mut c_void,
    ) -> Result<()> {
        let row_bytes = check_row(call.row_bytes)?;
        let remedy = "use fewer scales";
        let scale_words = at_most(call.scale_words, call.row_bytes, "scales in a row", remedy)?;
        let top_k = arguments::top_k(call.top_k, 0)?;
        let (sends, receives) = (route.tokens > 0, call.capacity > 0);
        arrays(&[
            (call.x, 16, sends),
            (call.x_scales, 4, sends && scale_words > 0),
            (call.choices, 8, sends && top_k > 0),
            (call.weights, 4, sends && top_k > 0),
            (call.rows, 16, receives),
            (call.scales, 4, receives && scale_words > 0),
            (call.row_choices, 8, receives && top_k > 0),
            (call.row_weights, 4, receives && top_k > 0),
            (call.source_tokens, 4, receives),
        ])?;
        let bytes = call.row_bytes + 4 * (call.scale_words + 2 * call.top_k);
        let shapes = (kernels::DISPATCH, row_bytes, scale_words, top_k);
        let (group, arguments) = self.stream(route, bytes, 1, call.capacity, shapes)?;
        let call = DispatchCall {
            group,
            route: arguments,
            x: call.x,
            x_scales: call.x_scales,
            token_stride: call.scale_strides[0] as u64,
            scale_stride: call.scale_strides[1] as u64,
            choices: call.choices,
            weights: call.weights,
            rows: call.rows,
            scales: call.scales,
            row_choices: call.row_choices,
            row_weights: call.row_weights,
            source_tokens: call.source_tokens,
            row_bytes,
            scale_words,
            top_k,
            experts: route.experts as u32,
        };
        let launch = Launch::new(kernels::DISPATCH, route.stripes, &call);
        // SAFETY: the caller's promise is passed on.
        unsafe { self.exchange(&mut locked(&self.progress), launch, stream) }
    }

    /// Queues the return of rows along a route.
    ///
    /// # Safety
    ///
    /// As for [`dispatch`](Self::dispatch).
    pub unsafe fn combine(&self, route: &Route, call: &Combine, stream: *mut c_void) -> Result<()> {
        let row_bytes = check_row(call.hidden.saturating_mul(2))?;
        let top_k = arguments::top_k(call.top_k, 0)?;
        let (sends, receives) = (call.capacity > 0, route.tokens > 0);
        let [first_bias, second_bias] = call.biases;
        arrays(&[
            (call.rows, 16, sends),
            (call.row_weights, 4, sends && top_k > 0),
            (call.source_tokens, 4, sends),
            (first_bias, 16, false),
            (second_bias, 16, false),
            (call.combined, 16, receives),
            (call.combined_weights, 4, receives && top_k > 0),
        ])?;
        let bytes = row_bytes as usize + 4 * call.top_k;
        let shapes = (kernels::COMBINE, row_bytes, top_k);
        let (group, arguments) =
            self.stream(route, bytes, self.size().min(8), call.capacity, shapes)?;
        let call = CombineCall {
            group,
            route: arguments,
            rows: call.rows,
            row_weights: call.row_weights,
            source_tokens: call.source_tokens,
            first_bias,
            second_bias,
            combined: call.combined,
            combined_weights: call.combined_weights,
            hidden: row_bytes / 2,
            top_k,
        };
        let launch = Launch::new(kernels::COMBINE, route.stripes, &call);
        // SAFETY: the caller's promise is passed on.
        unsafe { self.exchange(&mut locked(&self.progress), launch, stream) }
    }

    fn check_tokens(&self, tokens: usize) -> Result<u32> {
        let limit = i32::MAX as usize / self.size() - STEP_ROWS;
        at_most(tokens, limit, "tokens in one call", "send them in several calls")
    }

    /// Cuts the mailboxes into rings for rows that take `bytes` there, about `copies` for each token.
    fn stream(
        &self,
        route: &Route,
        bytes: usize,
        copies: usize,
        capacity: usize,
        shapes: impl Hash,
    ) -> Result<(Group, RouteArguments)> {
        let row_stride = bytes.next_multiple_of(ALIGN);
        let rings = route.stripes * RING_STEPS * row_stride;
        self.check_room(rings)?;
        // Longer steps need fewer flags, but between mapped GPUs the rings should stay in the cache.
        let step_bytes = match self.memory.links.slowest() {
            LinkKind::Device if copies == 1 => 60 << 10,
            LinkKind::Device => (228 << 10) / copies,
            LinkKind::Host => 16 << 10,
            LinkKind::Network => 64 << 10,
        };
        let room = (self.memory.message_bytes / rings).min(STEP_ROWS / self.size());
        let step_tokens = (step_bytes / row_stride).clamp(1, room.min(MOST_STEP_TOKENS)) as u32;
        let arguments = RouteArguments {
            token_in_rank: route.token_in_rank,
            handle: route.handle,
            ring_at: self.memory.message_at as u64,
            row_stride: row_stride as u64,
            tokens: route.tokens as u32,
            capacity: at_most(capacity, i32::MAX as usize, "rows received", "expect fewer")?,
        };
        Ok((Group { step_tokens, ..self.group(route.stripes, (shapes, route.experts)) }, arguments))
    }
}
