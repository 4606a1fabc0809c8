//! HSA's packets, as `hsa.h` lays them out for 64 bits.

use bytemuck::{Pod, Zeroable};

/// What a packet is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PacketType {
    /// One whose layout is a vendor's.
    VendorSpecific,
    /// An empty slot.
    Invalid,
    /// A [`KernelDispatch`].
    KernelDispatch,
    /// A [`Barrier`] that waits for all its signals.
    BarrierAnd,
    /// An [`AgentDispatch`].
    AgentDispatch,
    /// A [`Barrier`] that waits for one of its signals.
    BarrierOr,
}

/// How far a packet's acquire or release fence reaches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scope {
    /// There is no fence.
    None,
    /// The agent that runs the packet.
    Agent,
    /// Every agent. To farput's proxy, that includes the command's target.
    System,
}

/// A packet's first two bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Header(pub u16);

impl Header {
    const BARRIER: u16 = 1 << 8;
    const ACQUIRE_SHIFT: u32 = 9;
    const RELEASE_SHIFT: u32 = 11;

    /// A header without the barrier bit.
    #[inline]
    pub const fn new(kind: PacketType, acquire: Scope, release: Scope) -> Self {
        let fences =
            (acquire as u16) << Self::ACQUIRE_SHIFT | (release as u16) << Self::RELEASE_SHIFT;
        Self(kind as u16 | fences)
    }

    /// Sets the barrier bit: the packet starts only when all earlier packets are complete.
    #[must_use]
    pub const fn with_barrier(self) -> Self {
        Self(self.0 | Self::BARRIER)
    }

    #[inline]
    pub(super) fn is(self, kind: PacketType) -> bool {
        self.0 as u8 == kind as u8
    }

    #[inline]
    pub(super) fn has_barrier(self) -> bool {
        self.0 & Self::BARRIER != 0
    }

    #[inline]
    pub(super) fn releases_to_system(self) -> bool {
        self.0 >> Self::RELEASE_SHIFT & 3 == Scope::System as u16
    }
}

/// The 64 bytes of a packet of any type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Packet(pub [u64; 8]);

impl Packet {
    /// Its header.
    #[inline]
    pub fn header(&self) -> Header {
        bytemuck::cast::<u64, [Header; 4]>(self.0[0])[0]
    }

    /// Refuses an INVALID packet, which a consumer would take for an empty slot and wait at for
    /// ever.
    pub(super) fn check(&self) -> crate::Result<()> {
        let rule = "a packet of the type INVALID cannot be submitted";
        crate::error::require(!self.header().is(PacketType::Invalid), rule)
    }
}

macro_rules! packets {
    ($($(#[$meta:meta])* $name:ident { $($field:ident: $type:ty,)* })*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
        #[repr(C)]
        pub struct $name {
            $(
                #[doc = concat!("HSA's `", stringify!($field), "`.")]
                pub $field: $type,
            )*
        }

        impl From<$name> for Packet {
            #[inline]
            fn from(packet: $name) -> Self {
                bytemuck::cast(packet)
            }
        }
    )*};
}

packets! {
    /// `hsa_agent_dispatch_packet_t`, whose `type` is `function` here. See [`Function`](super::Function).
    AgentDispatch {
        header: Header,
        function: u16,
        reserved0: u32,
        return_address: u64,
        arg: [u64; 4],
        reserved2: u64,
        completion_signal: u64,
    }

    /// `hsa_barrier_and_packet_t` and `hsa_barrier_or_packet_t`. No later packet starts before it ends.
    Barrier {
        header: Header,
        reserved0: u16,
        reserved1: u32,
        dep_signal: [u64; 5],
        reserved2: u64,
        completion_signal: u64,
    }

    /// `hsa_kernel_dispatch_packet_t`, for an [`Attached`](super::Attached) queue.
    KernelDispatch {
        header: Header,
        setup: u16,
        workgroup_size_x: u16,
        workgroup_size_y: u16,
        workgroup_size_z: u16,
        reserved0: u16,
        grid_size_x: u32,
        grid_size_y: u32,
        grid_size_z: u32,
        private_segment_size: u32,
        group_segment_size: u32,
        kernel_object: u64,
        kernarg_address: u64,
        reserved2: u64,
        completion_signal: u64,
    }
}
