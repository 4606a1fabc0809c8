//! What every PE of a job must have the same.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use farput_core::Bootstrap;
use farput_rendezvous::require_same;

use crate::Result;
use crate::settings::{Row, Settings};

/// The settings that shape what PEs share.
const SHARED: &[&str] =
    &["FARPUT_HEAP_SIZE", "FARPUT_HEAP", "FARPUT_RING_SIZE", "FARPUT_SHARED_MEMORY", "FARPUT_MLX5"];

/// Each value travels as this many bytes of text.
const WIDTH: usize = 32;

/// Fails on every PE, naming both values, if two differ in their `backend`, the layout of their
/// rings or a shared setting.
pub(crate) fn check(
    settings: &Settings,
    backend: String,
    bootstrap: &mut dyn Bootstrap,
) -> Result<()> {
    let rows = SHARED.iter().filter_map(|name| Row::named(name));
    let layout = ("the layout version of the rings", farput_gpu::LAYOUT_VERSION.to_string());
    let mut terms = vec![layout, ("FARPUT_BACKEND", backend)];
    terms.extend(rows.map(|row| (row.name, (row.show)(settings))));
    compare(&terms, bootstrap)
}

fn compare(terms: &[(&str, String)], bootstrap: &mut dyn Bootstrap) -> Result<()> {
    let mine: String = terms.iter().map(|(_, value)| format!("{value:WIDTH$.WIDTH$}")).collect();
    // PEs nearly always agree, and in a large job a hash shows that with far fewer bytes.
    let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(&mine);
    let mut hashes = vec![0_u64; bootstrap.size()];
    bootstrap.all_gather(&hash.to_ne_bytes(), bytemuck::cast_slice_mut(&mut hashes))?;
    if hashes.iter().all(|theirs| *theirs == hash) {
        return Ok(());
    }
    let mut all = vec![0; mine.len() * bootstrap.size()];
    bootstrap.all_gather(mine.as_bytes(), &mut all)?;
    for (nth, (name, _)) in terms.iter().enumerate() {
        let values = all.chunks(WIDTH).skip(nth).step_by(terms.len());
        require_same(name, values.map(|value| String::from_utf8_lossy(value).trim_end().into()))?;
    }
    Ok(())
}

#[test]
fn rings_of_another_layout_are_refused_by_all() {
    let outcomes = crate::spawn(3, |job| {
        let (pe, team) = (job.context(), job.context().team_world());
        let terms = [("a setting", "on".into()), ("the layout", (1 + pe.pe() / 2).to_string())];
        Ok(compare(&terms, &mut pe.bootstrap(&team)).unwrap_err().to_string())
    });
    let message = "the layout must be the same on every PE, but PE 0 has 1 and PE 2 has 2";
    assert_eq!(outcomes.unwrap(), [message; 3]);
}
