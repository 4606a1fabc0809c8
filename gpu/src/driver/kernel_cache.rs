//! Compiled kernels on disk, so that a second start need not compile them.
//!
//! A file's name is the hash of all the compiler's inputs, and it begins with a hash of that name
//! and the image. So a stale file is never looked up, and a damaged one is detected and compiled
//! again.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex};

use sha2::{Digest, Sha256};

use crate::header::header_names;
use crate::{HEADERS, locked};

/// The oldest files are removed to keep the folder under this size.
const MOST_BYTES: u64 = 256 << 20;

type Hash = [u8; 32];

fn hash<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> Hash {
    let add = |hasher: Sha256, part: &[u8]| {
        hasher.chain_update((part.len() as u64).to_le_bytes()).chain_update(part)
    };
    parts.into_iter().fold(Sha256::new(), add).finalize().into()
}

/// A folder of compiled kernels.
#[derive(Debug)]
pub(super) struct KernelCache {
    folder: PathBuf,
    most_bytes: u64,
}

impl KernelCache {
    /// `farput/kernels` in `XDG_CACHE_HOME`, or else in `~/.cache`.
    pub fn of_user() -> Option<Self> {
        let named = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
        let home = || Some(std::env::home_dir()?.join(".cache"));
        let root = named.filter(|path| path.is_absolute()).or_else(home)?;
        Some(Self { folder: root.join("farput/kernels"), most_bytes: MOST_BYTES })
    }

    /// Returns the cached image of `source`, or calls `compile` to make it. `compiler` must name
    /// everything else that affects the image.
    pub fn get_or_compile<E>(
        &self,
        compiler: &str,
        source: &str,
        options: &[&str],
        compile: impl FnOnce() -> Result<Vec<u8>, E>,
    ) -> Result<Vec<u8>, E> {
        static HEADER: LazyLock<Hash> = LazyLock::new(|| {
            hash(HEADERS.iter().flat_map(|(path, text)| [path.as_bytes(), text.as_bytes()]))
        });
        /// A lock for each key, so that when PE threads want the same kernels, one compiles for
        /// all.
        static TURNS: Mutex<BTreeMap<Hash, Arc<Mutex<()>>>> = Mutex::new(BTreeMap::new());
        if may_read_files(source, options) {
            return compile();
        }
        let texts = [compiler, source].into_iter().chain(options.iter().copied());
        let key = hash([&HEADER[..]].into_iter().chain(texts.map(str::as_bytes)));
        let turn = locked(&TURNS).entry(key).or_default().clone();
        let _turn = locked(&turn);
        let path = self.folder.join(key.map(|byte| format!("{byte:02x}")).concat());
        if let Some(image) = load(&path, &key) {
            return Ok(image);
        }
        // A cache that cannot be written only costs time.
        compile().inspect(|image| drop(self.store(&path, &key, image)))
    }

    fn store(&self, path: &Path, key: &Hash, image: &[u8]) -> io::Result<()> {
        let _standard = farput_os::descriptor::hold_standard();
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        // Past this limit a write would end the process with a signal.
        let limit = rustix::process::getrlimit(rustix::process::Resource::Fsize).current;
        if limit.is_some_and(|limit| limit < (size_of::<Hash>() + image.len()) as u64) {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
        file.write_all(&hash([key, image]))?;
        file.write_all(image)?;
        file.persist(path)?;
        self.remove_oldest()
    }

    fn remove_oldest(&self) -> io::Result<()> {
        let describe = |entry: fs::DirEntry| {
            let file = entry.metadata().ok()?;
            Some((file.modified().ok()?, file.len(), entry.path()))
        };
        let mut files: Vec<_> =
            fs::read_dir(&self.folder)?.flatten().filter_map(describe).collect();
        files.sort();
        let mut kept = 0;
        for (_, len, path) in files.into_iter().rev() {
            kept += len;
            if kept > self.most_bytes {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }
}

fn load(path: &Path, key: &Hash) -> Option<Vec<u8>> {
    // Code that another user has put there is not run.
    let found = fs::symlink_metadata(path).ok()?;
    if !found.is_file() || found.uid() != rustix::process::geteuid().as_raw() {
        return None;
    }
    let mut bytes = Vec::new();
    farput_os::descriptor::open_file(path).ok()?.read_to_end(&mut bytes).ok()?;
    let (sum, image) = bytes.split_first_chunk()?;
    (hash([key, image]) == *sum).then(|| image.into())
}

/// Whether the compiler might read a file, whose changes the key would miss.
fn may_read_files(source: &str, options: &[&str]) -> bool {
    let names_files = |option: &&str| {
        let option = option.trim_start();
        option.starts_with("-I") || option.starts_with("-i") || option.contains("include")
    };
    let is_offered =
        |name: &str| HEADERS.iter().any(|(path, _)| header_names(path).iter().any(|n| n == name));
    let is_on_disk = |name: &str| {
        [".", "/usr/include", "/usr/local/include"]
            .iter()
            .any(|at| Path::new(at).join(name).exists())
    };
    let includes_file = |line: &str| {
        let directive = line.trim_start().strip_prefix('#').map(str::trim_start);
        let Some(rest) = directive.and_then(|line| line.strip_prefix("include")) else {
            return false;
        };
        // An `#include` of a macro could name any file.
        let name = rest.trim_start().strip_prefix(['<', '"']);
        let name = name.and_then(|name| name.split(['>', '"']).next());
        name.is_none_or(|name| !is_offered(name) && is_on_disk(name))
    };
    options.iter().any(names_files) || source.lines().any(includes_file)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SOURCE: &str = "#include <farput/device.hpp>\n";

    fn cache_in(folder: &Path) -> KernelCache {
        KernelCache { folder: folder.join("kernels"), most_bytes: MOST_BYTES }
    }

    /// Whether the cache had to compile. It checks the image either way.
    fn compiles(cache: &KernelCache, compiler: &str, source: &str, options: &[&str]) -> bool {
        let (image, mut compiled) =
            (format!("{compiler} {source} {options:?}").into_bytes(), false);
        let compile = || {
            compiled = true;
            Ok::<_, ()>(image.clone())
        };
        assert_eq!(cache.get_or_compile(compiler, source, options, compile).as_ref(), Ok(&image));
        compiled
    }

    fn files(cache: &KernelCache) -> Vec<PathBuf> {
        fs::read_dir(&cache.folder).unwrap().map(|entry| entry.unwrap().path()).collect()
    }

    #[test]
    fn only_the_same_compiler_source_and_options_are_served() {
        let folder = tempfile::tempdir().unwrap();
        let requests: [(_, _, &[&str]); 5] = [
            ("13.0", SOURCE, &["-DA", "-DB"]),
            ("13.1", SOURCE, &["-DA", "-DB"]),
            ("13.0", "", &["-DA", "-DB"]),
            ("13.0", SOURCE, &["-DA-DB"]),
            ("13.0", SOURCE, &[]),
        ];
        let cache = cache_in(folder.path());
        let round = || requests.map(|(by, source, options)| compiles(&cache, by, source, options));
        assert_eq!([round(), round()], [[true; 5], [false; 5]]);
    }

    #[test]
    fn a_damaged_file_is_compiled_again_and_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let cache = cache_in(folder.path());
        let ask = || compiles(&cache, "", SOURCE, &[]);
        ask();
        let path = &files(&cache)[0];
        let whole = fs::read(path).unwrap();
        let flipped = [&whole[..40], &[!whole[40]], &whole[41..]].concat();
        for damaged in [&[][..], &whole[..whole.len() - 1], &flipped] {
            fs::write(path, damaged).unwrap();
            assert_eq!([ask(), ask()], [true, false]);
        }
    }

    #[test]
    fn a_folder_that_cannot_be_made_only_costs_time() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let cache = cache_in(file.path());
        assert_eq!([(); 2].map(|()| compiles(&cache, "", SOURCE, &[])), [true; 2]);
    }

    #[test]
    fn source_that_may_read_files_is_always_compiled() {
        let folder = tempfile::tempdir().unwrap();
        let (cache, own) = (cache_in(folder.path()), folder.path().join("own.h"));
        fs::write(&own, "").unwrap();
        let by_path = format!("  # include \"{}\"", own.display());
        let requests: [(_, &[&str]); 4] = [
            (&by_path[..], &[]),
            ("#include NAME", &[]),
            (SOURCE, &["-I/opt"]),
            (SOURCE, &["--pre-include=own.h"]),
        ];
        for (source, options) in requests.iter().chain(&requests) {
            assert!(compiles(&cache, "", source, options), "{source} {options:?}");
        }
    }

    #[test]
    fn the_folder_stays_under_its_size() {
        let folder = tempfile::tempdir().unwrap();
        let cache = KernelCache { most_bytes: 200, ..cache_in(folder.path()) };
        for nth in 0..10 {
            compiles(&cache, &nth.to_string(), SOURCE, &[]);
        }
        assert_eq!(files(&cache).len(), 3);
    }
}
