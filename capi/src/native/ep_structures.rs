//! The header's structures for expert parallelism. Each has the fields of one of `farput_ep`'s,
//! with pointers where that has addresses.

use std::ffi::{c_int, c_void};
use std::time::Duration;

use farput_ep::{Address, Format, Sizes};

use super::error::Result;
use super::export::{Enum, c_struct};

/// What C has passed, and `farput_ep`'s form of it.
pub trait Converts {
    type To;

    fn convert(&self) -> Result<Self::To>;
}

macro_rules! mirrors {
    ($($c_name:literal: $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {
        $(
            c_struct!($c_name: struct $name { $($field: $type),* });

            impl Converts for $name {
                type To = farput_ep::$name;

                fn convert(&self) -> Result<Self::To> {
                    Ok(farput_ep::$name { $($field: self.$field.convert()?),* })
                }
            }
        )*

        #[cfg(test)]
        pub fn definitions() -> Vec<String> {
            vec![Options::definition(), $($name::definition()),*]
        }
    };
}

impl<T> Converts for *const T {
    type To = Address;

    fn convert(&self) -> Result<Address> {
        Ok(self.expose_provenance() as Address)
    }
}

impl<T: Converts> Converts for [T; 2] {
    type To = [T::To; 2];

    fn convert(&self) -> Result<Self::To> {
        Ok([self[0].convert()?, self[1].convert()?])
    }
}

impl Converts for usize {
    type To = usize;

    fn convert(&self) -> Result<usize> {
        Ok(*self)
    }
}

impl Converts for Enum<Format> {
    type To = Format;

    fn convert(&self) -> Result<Format> {
        self.get()
    }
}

type Rows = *const c_void;

mirrors! {
    "farput_ep_shape": Shape { max_tokens: usize, hidden: usize, experts: usize }
    "farput_ep_low_latency_dispatch_args": LowLatencyDispatch {
        shape: Shape, format: Enum<Format>, tokens: usize, top_k: usize, x: Rows,
        choices: *const i64, rows: Rows, scales: *const c_void, counts: *const c_int,
        source_tokens: *const c_int, source_ranges: *const i64, handle: *const c_void,
        total_counts: *const c_int, wait_cycles: *const i64,
    }
    "farput_ep_low_latency_combine_args": LowLatencyCombine {
        shape: Shape, tokens: usize, top_k: usize, rows: Rows, choices: *const i64,
        weights: *const f32, handle: *const c_void, combined: Rows, wait_cycles: *const i64,
    }
    "farput_ep_layout_args": Layout {
        tokens: usize, top_k: usize, experts: usize, choices: *const i64,
        tokens_per_rank: *const c_int, tokens_per_expert: *const c_int, token_in_rank: *const c_void,
    }
    "farput_ep_plan_args": Plan {
        tokens: usize, experts: usize, row_bytes: usize, multiprocessors: usize,
        tokens_per_rank: *const c_int, tokens_per_expert: *const c_int, token_in_rank: *const c_void,
        rank_prefix: *const c_int, handle: *const c_void,
    }
    "farput_ep_dispatch_args": Dispatch {
        row_bytes: usize, scale_words: usize, top_k: usize, capacity: usize, x: Rows,
        x_scales: *const c_void, scale_strides: [usize; 2], choices: *const i64,
        weights: *const f32, rows: Rows, scales: *const c_void, row_choices: *const i64,
        row_weights: *const f32, source_tokens: *const c_int,
    }
    "farput_ep_combine_args": Combine {
        hidden: usize, top_k: usize, capacity: usize, rows: Rows, row_weights: *const f32,
        source_tokens: *const c_int, biases: [Rows; 2], combined: Rows,
        combined_weights: *const f32,
    }
}

c_struct! {
    "farput_ep_options": struct Options {
        message_bytes: usize, combine_bytes: usize, multiprocessors: usize, timeout_ns: u64,
        shrink: c_int,
    }
}

impl Options {
    fn sizes(&self) -> Sizes {
        Sizes { message_bytes: self.message_bytes, combine_bytes: self.combine_bytes }
    }

    pub fn reserve(&mut self, sizes: Sizes) {
        let sizes = self.sizes().max(sizes);
        (self.message_bytes, self.combine_bytes) = (sizes.message_bytes, sizes.combine_bytes);
    }
}

impl Converts for Options {
    type To = farput_ep::Options;

    fn convert(&self) -> Result<Self::To> {
        let mut options = farput_ep::Options::new(self.sizes());
        options.multiprocessors = Some(self.multiprocessors).filter(|&most| most > 0);
        options.timeout = (self.timeout_ns > 0).then(|| Duration::from_nanos(self.timeout_ns));
        options.shrink = self.shrink != 0;
        Ok(options)
    }
}
