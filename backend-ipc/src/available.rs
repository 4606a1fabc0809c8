//! How much memory this process can still take.
//!
//! The kernel lets a `memfd` outgrow the machine's memory or a cgroup's limit, and then kills a
//! process of its choice. So the library has to ask first.

use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use farput_core::{Bootstrap, Error, Result};
use farput_os::descriptor;

/// What a cgroup keeps free for page tables and for the program, beside 1/64 of its limit.
const MARGIN: u64 = 4 << 20;

/// The names of a memory controller's files and counters, in one version of cgroups.
struct Controller {
    limit: &'static str,
    usage: &'static str,
    /// The counters of memory that the kernel frees before it kills.
    caches: &'static [&'static str],
}

const VERSION_1: Controller = Controller {
    limit: "memory.limit_in_bytes",
    usage: "memory.usage_in_bytes",
    caches: &["total_inactive_file ", "total_active_file "],
};

const VERSION_2: Controller = Controller {
    limit: "memory.max",
    usage: "memory.current",
    caches: &["inactive_file ", "active_file ", "slab_reclaimable "],
};

/// Version 1 shows "no limit" as a number above this.
const UNLIMITED: u64 = 1 << 62;

/// A file's text, in few system calls. The caller holds the standard descriptors.
fn read(path: impl AsRef<Path>) -> String {
    let mut bytes = Vec::with_capacity(4096);
    // The second way raises the limit on descriptors if it must.
    if let Ok(file) = File::open(&path).or_else(|_| descriptor::open_file(&path)) {
        // A bare file would first be asked for its size, which these files do not know.
        let _ = file.take(u64::MAX).read_to_end(&mut bytes);
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

/// The number on the line of `text` that begins with `name`.
fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}

/// The folders of a process's memory cgroup and of those above it, given its `cgroup` and
/// `mountinfo` files.
fn find_groups(membership: &str, mounts: &str) -> Vec<(PathBuf, &'static Controller)> {
    let has_memory = |list: &str| list.split(',').any(|name| name == "memory");
    let of_mount = |line: &str| {
        let (place, kind) = line.split_once(" - ")?;
        let (mut place, mut kind) = (place.split(' ').skip(3), kind.split(' '));
        let is_version_2 = match kind.next()? {
            "cgroup2" => true,
            "cgroup" if has_memory(kind.nth(1)?) => false,
            _ => return None,
        };
        let path = membership.lines().find_map(|line| {
            let (names, path) = line.split_once(':')?.1.split_once(':')?;
            if is_version_2 { names.is_empty() } else { has_memory(names) }.then_some(path)
        })?;
        let mut next_path = || Some(place.next()?.replace("\\040", " ").replace("\\134", "\\"));
        let (root, folder) = (next_path()?, PathBuf::from(next_path()?));
        let controller = if is_version_2 { &VERSION_2 } else { &VERSION_1 };
        let groups = Path::new(path).strip_prefix(root).ok()?.ancestors();
        Some(groups.map(|group| (folder.join(group), controller)).collect::<Vec<_>>())
    };
    mounts.lines().filter_map(of_mount).flatten().collect()
}

/// The room in a group, or less if even that is `enough`: counting its caches is slow.
fn room_in_group(
    controller: &Controller,
    enough: u64,
    read: impl Fn(&str) -> String,
) -> Option<u64> {
    let number = |file| field(&read(file), "");
    let limit = number(controller.limit).filter(|limit| *limit < UNLIMITED)?;
    let room = |used: u64| limit.saturating_sub(used + MARGIN + limit / 64);
    let used = number(controller.usage)?;
    if room(used) >= enough {
        return Some(room(used));
    }
    let counters = read("memory.stat");
    let caches: u64 = controller.caches.iter().filter_map(|name| field(&counters, name)).sum();
    Some(room(used.saturating_sub(caches)))
}

/// The machine's unused memory, less an eighth of all, which is far more than the kernel holds back.
fn surely_free() -> u64 {
    // SAFETY: zeros are a valid `sysinfo`, and stay if the call fails.
    let facts = unsafe {
        let mut facts: libc::sysinfo = std::mem::zeroed();
        libc::sysinfo(&mut facts);
        facts
    };
    facts.freeram.saturating_sub(facts.totalram / 8) as u64 * u64::from(facts.mem_unit)
}

/// The room in the machine, or less if even that is `enough`.
fn room_in_machine(enough: u64) -> Option<u64> {
    let free = surely_free();
    if free >= enough {
        return Some(free);
    }
    let info = read("/proc/meminfo");
    Some((field(&info, "MemAvailable:")? + field(&info, "SwapFree:").unwrap_or(0)) * 1024)
}

/// A cgroup that this process is in or, without a folder, the machine.
struct Limit {
    folder: Option<&'static Path>,
    room: u64,
}

impl Limit {
    /// All that apply to this process, with the least room first. Room beyond `enough` may be left out.
    fn all(enough: u64) -> Vec<Self> {
        let _held = descriptor::hold_standard();
        static GROUPS: OnceLock<Vec<(PathBuf, &Controller)>> = OnceLock::new();
        let groups = GROUPS.get_or_init(|| {
            let mut groups = find_groups(
                &read("/proc/thread-self/cgroup"),
                &read("/proc/thread-self/mountinfo"),
            );
            groups.retain(|(folder, controller)| folder.join(controller.limit).exists());
            groups
        });
        let groups = groups.iter().filter_map(|(folder, controller)| {
            let room = room_in_group(controller, enough, |file| read(folder.join(file)))?;
            Some(Self { folder: Some(folder), room })
        });
        let machine = room_in_machine(enough).map(|room| Self { folder: None, room });
        let mut limits: Vec<Self> = machine.into_iter().chain(groups).collect();
        limits.sort_by_key(|limit| limit.room);
        limits
    }

    /// A number that is the same for all processes to which this limit applies, and is not 0.
    fn identity(&self) -> u64 {
        let folder = self.folder.and_then(|folder| folder.metadata().ok());
        let (mut hasher, _held) = (DefaultHasher::new(), descriptor::hold_standard());
        read("/proc/sys/kernel/random/boot_id").hash(&mut hasher);
        folder.map(|folder| (folder.dev(), folder.ino())).hash(&mut hasher);
        hasher.finish() | 1
    }

    fn check(&self, need: u64) -> Result<()> {
        let (what, remedy) = match self.folder {
            _ if need <= self.room => return Ok(()),
            Some(_) => (
                "bytes of free memory in this process's cgroup",
                "allocate less, or raise the cgroup's memory.max (memory.limit_in_bytes in \
                 version 1), as with Slurm's --mem or Docker's --memory",
            ),
            None => ("bytes of free memory", "allocate less, or run fewer PEs on this machine"),
        };
        Err(Error::Limit { what, need, limit: self.room, remedy })
    }
}

/// How many bytes there is room for at least, or an error if there is none for `need`.
pub(crate) fn room_for(need: u64) -> Result<u64> {
    Limit::all(need.saturating_mul(2))
        .first()
        .map_or(Ok(u64::MAX), |limit| limit.check(need).map(|()| limit.room))
}

/// What a PE needs, and the identities of the tightest limits that apply to it.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Demand {
    need: u64,
    limits: [u64; 7],
}

/// The bytes that all `demands` under one limit need.
fn need_under(identity: u64, demands: &[Demand]) -> u64 {
    demands.iter().filter(|demand| demand.limits.contains(&identity)).map(|it| it.need).sum()
}

/// Checks that each of this process's limits has room for the `need` of all members that share it.
/// They all call it together.
pub(crate) fn check_together(need: u64, members: &mut dyn Bootstrap) -> Result<()> {
    let (limits, mut own) = (Limit::all(u64::MAX), Demand { need, ..Demand::default() });
    own.limits.iter_mut().zip(&limits).for_each(|(identity, limit)| *identity = limit.identity());
    let mut demands = vec![own; members.size()];
    members.all_gather(bytemuck::bytes_of(&own), bytemuck::cast_slice_mut(&mut demands))?;
    let mut each = limits.iter().zip(own.limits);
    each.try_for_each(|(limit, identity)| limit.check(need_under(identity, &demands)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn folders(membership: &str, mounts: &str) -> Vec<PathBuf> {
        let groups = find_groups(membership, mounts).into_iter();
        groups.map(|(folder, controller)| folder.join(controller.limit)).collect()
    }

    #[test]
    fn a_group_and_those_above_it_are_found_in_both_versions() {
        let mounts = "22 1 0:5 / /proc rw - proc proc rw\n\
                      30 22 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n";
        let expected = ["/job/step/", "/job/", "/"].map(|g| format!("/sys/fs/cgroup{g}memory.max"));
        assert_eq!(folders("0::/job/step\n", mounts), expected.map(PathBuf::from));

        // A container sees only its own part of the tree.
        let mounts = "40 22 0:30 /docker/a /cg/cpu rw - cgroup cgroup rw,cpu\n\
                      41 22 0:31 /docker/a /cg/my\\040memory rw - cgroup cgroup rw,memory\n";
        let expected = ["/b/", "/"].map(|g| format!("/cg/my memory{g}memory.limit_in_bytes"));
        let found = folders("5:cpu:/docker/a\n4:memory:/docker/a/b\n0::/\n", mounts);
        assert_eq!(found, expected.map(PathBuf::from));
    }

    #[test]
    fn a_limit_counts_only_the_pes_under_it() {
        let demand = |need, task| Demand { need, limits: [task, 9, 0, 0, 0, 0, 0] };
        let demands = [demand(100, 1), demand(20, 3), demand(5, 3)];
        assert_eq!([1, 3, 9].map(|limit| need_under(limit, &demands)), [100, 25, 125]);
    }

    #[test]
    fn caches_count_as_room_and_a_margin_does_not() {
        let room = |limit: &str, enough| {
            room_in_group(&VERSION_2, enough, |file| match file {
                "memory.max" => format!("{limit}\n"),
                "memory.current" => format!("{}\n", 500 << 20),
                "memory.stat" => {
                    format!("shmem 7\ninactive_file {0}\nactive_file {0}\n", 100 << 20)
                }
                _ => String::new(),
            })
        };
        assert_eq!(room("max", 0), None);
        let limit = (640 << 20).to_string();
        assert_eq!(room(&limit, 127 << 20), Some((640 - 300 - 14) << 20));
        assert_eq!(room(&limit, 126 << 20), Some((640 - 500 - 14) << 20));
    }
}
