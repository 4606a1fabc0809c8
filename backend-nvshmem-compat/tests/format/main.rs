//! The words of requests, and the format on the queue engine with no proxy.

mod properties;
mod ring;
mod vectors;

use farput_backend_nvshmem_compat::Version;
use farput_backend_nvshmem_compat::wire::{Pair, Position, Request};
use farput_core::Result;

fn emit(request: Request<'_>, version: Version, counter: u64) -> Result<Vec<u64>> {
    let mut words = Vec::new();
    let outcome = request.emit(version, Position::new(counter), |word| words.push(word));
    assert_eq!(request.words(version), outcome.map(|()| words.len() as u64));
    assert!(outcome.is_ok() || words.is_empty());
    outcome.map(|()| words)
}

/// It panics if the parser reads past `words`, or leaves any.
fn parse(words: &[u64], version: Version, counter: u64) -> Result<Option<Request<'static>>> {
    let (load, pairs) = (|nth: u64| words[nth as usize], vec![Pair::default(); 8].leak());
    let parsed = Request::parse(version, Position::new(counter), load, pairs)?;
    Ok(parsed.inspect(|(_, taken)| assert_eq!(*taken, words.len() as u64)).map(|parsed| parsed.0))
}

#[test]
fn a_version_is_named_exactly_and_an_unknown_one_lists_the_known() {
    for text in ["3.4.5", " v3.4.5 ", "V3.4.5-0", "3.4.5.0"] {
        assert_eq!(text.parse(), Ok(Version::V3_4_5));
    }
    assert_eq!("3.8".parse(), Ok(Version::V3_8_0));
    for text in ["", "3", "3.4", "3.5.19", "3.8.1", "3.8.0.1", "latest"] {
        let message = text.parse::<Version>().unwrap_err().to_string();
        assert!(
            Version::KNOWN.iter().all(|known| message.contains(&known.to_string())),
            "{message}"
        );
    }
}
