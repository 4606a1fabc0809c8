//! Queuing a program's kernels on a stream.

use farput_core::Result;

use super::{Arguments, Driver, Program, Raw, Stream, c_string};
use crate::Grid;

impl<D: Driver> Stream<D> {
    /// Queues the `extern "C"` kernel `name` on `blocks` blocks of `threads` threads.
    ///
    /// # Safety
    ///
    /// `arguments` are the bytes of the kernel's parameters, and the kernel is sound with them. The
    /// program, and all that the arguments name, a device context too, outlive the kernel.
    pub unsafe fn launch(
        &self,
        program: &Program<D>,
        name: &str,
        (blocks, threads): (u32, u32),
        arguments: &[&[u8]],
    ) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.launch_grid(program, name, Grid::new(blocks, threads), arguments) }
    }

    /// Like `launch`, on a [`Grid`], which may have three dimensions and dynamic shared memory.
    ///
    /// # Safety
    ///
    /// As for [`launch`](Self::launch).
    pub unsafe fn launch_grid(
        &self,
        program: &Program<D>,
        name: &str,
        grid: Grid,
        arguments: &[&[u8]],
    ) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            program.launch(Raw(self.as_raw()), &c_string(name)?, grid, Arguments::Each(arguments))
        }
    }

    /// Like `launch_grid`, for a kernel whose blocks wait for each other or for other PEs' blocks.
    /// `pes` PEs of this process share the GPU. It refuses a grid that could not be resident all at
    /// once, and the error names the largest that could.
    ///
    /// # Safety
    ///
    /// As for [`launch`](Self::launch).
    pub unsafe fn launch_resident(
        &self,
        program: &Program<D>,
        name: &str,
        grid: Grid,
        pes: usize,
        arguments: &[&[u8]],
    ) -> Result<()> {
        grid.check_resident(program.most_resident(&c_string(name)?, grid, pes)?)?;
        // SAFETY: the caller's promise is passed on.
        unsafe { self.launch_grid(program, name, grid, arguments) }
    }
}
