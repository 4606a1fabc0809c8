//! Finds CUDA's libraries in NVIDIA's Python wheels, where the system's loader does not look.

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use super::sys;
use crate::locked;

static SITES: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Looks for NVRTC and nvJitLink in these folders of Python packages too, if the system has none. Those
/// of the environment that the program itself is installed in are always searched.
pub fn search_python_packages(folders: impl IntoIterator<Item = PathBuf>) {
    locked(&SITES).extend(folders);
}

/// The entries of `folder` whose names begin with `prefix`, in order.
fn entries(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let all = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let named = all.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    let mut paths: Vec<_> = named.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

fn find(file: &str) -> Option<PathBuf> {
    let mut sites = locked(&SITES).clone();
    let prefix =
        std::env::current_exe().ok().and_then(|it| Some(it.parent()?.parent()?.to_owned()));
    for python in prefix.iter().flat_map(|prefix| entries(&prefix.join("lib"), "python3")) {
        sites.extend(["site-packages", "dist-packages"].map(|name| python.join(name)));
    }
    let wheels = sites.iter().flat_map(|site| entries(&site.join("nvidia"), ""));
    wheels.map(|wheel| wheel.join("lib").join(file)).find(|path| path.exists())
}

/// Opens the library `file` from the system, or else from a wheel.
pub(super) fn open_from_either<T>(file: &str, open: impl Fn(&str) -> Option<T>) -> Option<T> {
    open(file).or_else(|| {
        let path = find(file)?;
        // NVRTC loads this by its bare name, which finds it once it is loaded.
        for builtins in entries(path.parent()?, "libnvrtc-builtins.so.") {
            std::mem::forget(sys::open(builtins.to_str()?));
        }
        open(path.to_str()?)
    })
}

#[test]
fn a_library_is_found_in_a_wheel_only_if_the_system_lacks_it() {
    let site = tempfile::tempdir().unwrap();
    let library = site.path().join("nvidia/cu13/lib/libonly-here.so.13");
    std::fs::create_dir_all(library.parent().unwrap()).unwrap();
    std::fs::write(&library, "").unwrap();
    let by_path = |file: &str| Path::new(file).exists().then(|| PathBuf::from(file));
    assert_eq!(open_from_either("libonly-here.so.13", by_path), None);
    search_python_packages([site.path().join("missing"), site.path().into()]);
    assert_eq!(open_from_either("libonly-here.so.13", by_path), Some(library));
    assert_eq!(open_from_either("libonly-here.so.13", |file| Some(file.len())), Some(18));
}
