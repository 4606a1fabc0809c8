//! The [`Nic`] that is real hardware.

use std::ffi::c_int;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use farput_core::{Error, Result};
use rdma_sys::{ibv_access_flags, ibv_device_attr};
use rustix::io::Errno;

use super::domain::{Domain, Owned, attributes, open};
use super::library::verbs;
use super::mlx5::Mlx5QueuePairs;
use super::queues::QueuePairs;
use super::{Keys, Memory, Mlx5Queues, Nic, NicLimits, Queues};
use crate::port::Port;

/// A port of a real NIC.
pub(crate) struct Device(Arc<Domain>);

impl Device {
    pub(crate) fn open(port: &Port) -> Result<Self> {
        let gone = Error::os("ibv_open_device", Errno::NODEV.raw_os_error());
        let context = open(|name| name == port.device).pop().ok_or(gone)?.1?;
        // SAFETY: the device is open, and `Domain` closes it last.
        let protection = unsafe {
            Owned::new(
                "ibv_alloc_pd",
                (verbs().ibv_alloc_pd)(context.get()),
                verbs().ibv_dealloc_pd,
            )
        }?;
        let attributes = attributes(&context)?;
        Ok(Self(Arc::new(Domain { protection, context, attributes, port: port.number })))
    }
}

impl Nic for Device {
    fn limits(&self) -> NicLimits {
        let ibv_device_attr { max_qp, max_qp_rd_atom, max_qp_init_rd_atom, .. } = self.0.attributes;
        let fetches = max_qp_rd_atom.min(max_qp_init_rd_atom).clamp(1, 16) as u8;
        NicLimits { atomics: self.0.has_atomics(), fetches, queue_pairs: max_qp as u64 }
    }

    unsafe fn register(
        &self,
        Memory { address, len, dma_buf, remote }: Memory<'_>,
    ) -> Result<Keys> {
        // Relaxed ordering is never asked for: a read or an atomic must push earlier writes ahead.
        let remote = if remote { self.0.remote_access() } else { 0 };
        let access = (ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0 | remote) as c_int;
        let domain = self.0.protection.get();
        // SAFETY: the caller vouches for the memory, and the keys hold the domain.
        unsafe {
            let (what, region) = match dma_buf {
                Some((file, offset)) => {
                    let what = "ibv_reg_dmabuf_mr";
                    let too_old = Error::os(what, Errno::NOSYS.raw_os_error());
                    let register = verbs().ibv_reg_dmabuf_mr.ok_or(too_old)?;
                    (what, register(domain, offset, len, address, file.as_raw_fd(), access))
                }
                None => ("ibv_reg_mr", (verbs().ibv_reg_mr)(domain, address as _, len, access)),
            };
            let region = Owned::new(what, region, verbs().ibv_dereg_mr)?;
            let (local, remote) = ((*region.get()).lkey, (*region.get()).rkey);
            Ok(Keys { local, remote, _registration: Box::new((region, self.0.clone())) })
        }
    }

    fn create_queues(&self, pes: usize) -> Result<Box<dyn Queues>> {
        Ok(Box::new(QueuePairs::new(self.0.clone(), pes)?))
    }

    fn create_mlx5_queues(&self, pes: usize) -> Result<Box<dyn Mlx5Queues>> {
        Ok(Box::new(Mlx5QueuePairs::new(self.0.clone(), pes)?))
    }
}
