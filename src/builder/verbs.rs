//! The settings of an InfiniBand or RoCE NIC.

use crate::Builder;

/// The settings of [`Backend::Ibverbs`](crate::Backend::Ibverbs).
impl Builder {
    /// The ports to choose among, such as `"mlx5_0"` or `"mlx5_0:1,mlx5_1:1"` (`FARPUT_NIC`).
    #[must_use]
    pub fn nic(mut self, names: &str) -> Self {
        self.overrides.set_text("FARPUT_NIC", names);
        self
    }

    /// Which of the port's addresses to send from (`FARPUT_GID_INDEX`).
    #[must_use]
    pub fn gid_index(self, index: u8) -> Self {
        self.set("FARPUT_GID_INDEX", move |s| s.nic.gid_index = Some(index))
    }

    /// The InfiniBand partition to send in (`FARPUT_PKEY`).
    #[must_use]
    pub fn partition_key(self, key: u16) -> Self {
        self.set("FARPUT_PKEY", move |s| s.nic.partition_key = Some(key))
    }

    /// The largest packet, in bytes (`FARPUT_MTU`).
    #[must_use]
    pub fn mtu(self, bytes: usize) -> Self {
        self.set("FARPUT_MTU", move |s| s.nic.mtu = Some(bytes))
    }

    /// The service level, from 0 to 15 (`FARPUT_SERVICE_LEVEL`).
    #[must_use]
    pub fn service_level(self, level: u8) -> Self {
        self.set("FARPUT_SERVICE_LEVEL", move |s| s.nic.service_level = level)
    }

    /// The traffic class (`FARPUT_TRAFFIC_CLASS`).
    #[must_use]
    pub fn traffic_class(self, class: u8) -> Self {
        self.set("FARPUT_TRAFFIC_CLASS", move |s| s.nic.traffic_class = class)
    }

    /// How many queue pairs lead to each PE (`FARPUT_QUEUE_PAIRS`).
    #[must_use]
    pub fn queue_pairs(self, count: usize) -> Self {
        self.set("FARPUT_QUEUE_PAIRS", move |s| s.nic.queue_pairs = Some(count))
    }

    /// Says that the fabric places each queue pair's writes in order, which saves a write after a
    /// fence one round trip (`FARPUT_ORDERED_WRITES`). Under adaptive routing that is false, and a
    /// signal could then arrive before its data.
    #[must_use]
    pub fn ordered_writes(self, ordered: bool) -> Self {
        self.set("FARPUT_ORDERED_WRITES", move |s| s.nic.ordered_writes = ordered)
    }
}
