//! Duties that only one copy of the library in a process can have.
//!
//! A program and its plug-ins may each link a copy, and copies share no variable. So a claim is an
//! empty mapping with a known name, which all of them can see.

use std::ptr;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::address_space::{MAPS, for_each_area};
use crate::descriptor;

/// This copy's claim to a duty, until it is dropped. A forked child does not inherit it.
#[derive(Debug)]
pub struct Claim {
    /// The mapping's address and process, unless it could not be made.
    mapping: Option<(usize, u32)>,
}

impl Claim {
    /// Claims `duty`, unless it is claimed already.
    pub fn new(duty: &str) -> Option<Self> {
        let map = || {
            let file = descriptor::open(|| memfd_create(name(duty), MemfdFlags::CLOEXEC)).ok()?;
            // SAFETY: a new mapping disturbs nothing, and nobody can touch this one.
            unsafe {
                let (none, private) = (ProtFlags::empty(), MapFlags::PRIVATE);
                let start = mm::mmap(ptr::null_mut(), 1, none, private, file, 0).ok()?;
                let _ = mm::madvise(start, 1, Advice::LinuxDontFork);
                Some((start.expose_provenance(), std::process::id()))
            }
        };
        // Maps first and counts afterwards, so that of two simultaneous claims at least one sees
        // the other.
        let claim = Self { mapping: map() };
        (count(duty) <= claim.mapping.iter().len()).then_some(claim)
    }

    /// Whether any copy has claimed `duty`.
    pub fn exists(duty: &str) -> bool {
        count(duty) > 0
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Some((start, _)) = self.mapping.filter(|(_, owner)| *owner == std::process::id()) {
            // SAFETY: the mapping is this claim's, and nothing uses it.
            let _ = unsafe { mm::munmap(ptr::with_exposed_provenance_mut(start), 1) };
        }
    }
}

fn name(duty: &str) -> String {
    format!("farput-claims-{duty}")
}

fn count(duty: &str) -> usize {
    let (name, mut count) = (format!("/memfd:{} ", name(duty)), 0);
    if let Ok(maps) = descriptor::open_file(MAPS) {
        let _ = for_each_area(maps, 0..usize::MAX, |area| {
            count += usize::from(area.name.starts_with(name.as_bytes()));
        });
    }
    count
}

#[test]
fn a_duty_has_one_holder_at_a_time() {
    let first = Claim::new("test").unwrap();
    assert!(Claim::new("test").is_none() && Claim::exists("test") && !Claim::exists("tes"));
    drop(first);
    assert!(!Claim::exists("test") && Claim::new("test").is_some());
}
