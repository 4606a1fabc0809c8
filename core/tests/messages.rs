//! An embedder of the bare core has none of farput's environment variables.

use std::fs;
use std::path::Path;

fn check(path: &Path, files: &mut usize) {
    if path.is_dir() {
        return fs::read_dir(path).unwrap().for_each(|entry| check(&entry.unwrap().path(), files));
    }
    *files += 1;
    assert!(!fs::read_to_string(path).unwrap().contains("FARPUT_"), "{} names one", path.display());
}

#[test]
fn the_core_names_no_environment_variable() {
    let mut files = 0;
    check(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &mut files);
    assert!(files > 0);
    let full = farput_core::Error::HeapFull { need: 8, largest: 0 }.to_string();
    assert!(full.ends_with("free something, or make the heap larger"), "{full}");
}
