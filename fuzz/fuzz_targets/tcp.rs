//! The requests and replies of the TCP backend.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| farput_backend_tcp::fuzzing::check(input));
