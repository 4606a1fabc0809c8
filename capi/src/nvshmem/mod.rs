//! NVSHMEM's host library, over one [`farput::Job`] that the process shares.
//!
//! `calls.c` defines NVSHMEM's functions from OpenSHMEM's table of types, and calls the
//! `farputi_nvshmem_` functions of these modules. As in OpenSHMEM, any error ends the job, and a local
//! buffer is trusted to be as long as the call says.
//!
//! Start reading at `lifecycle`. A program may choose its GPU after `nvshmem_init`, so start-up has two
//! stages: the PEs meet (`join`), and later set up the heap and kernels (`library`).

mod collective;
mod environment;
mod heap_choice;
mod join;
mod library;
mod lifecycle;
mod loaded;
mod memory;
mod modules;
mod rma;
mod split;
mod stage;
mod streams;
mod team;
mod watcher;

use farput::{Bootstrap, Context, Result, Team};

/// Gathers `mine` from every member of `team`, in rank order.
fn gather<T: bytemuck::Pod>(context: Context<'_>, team: &Team<'_>, mine: T) -> Result<Vec<T>> {
    let mut all = vec![mine; team.size()];
    let (mine, bytes) = (bytemuck::bytes_of(&mine), bytemuck::cast_slice_mut(&mut all));
    context.bootstrap(team).all_gather(mine, bytes).map(|()| all)
}

/// Whether every PE says yes.
fn all_agree(context: Context<'_>, yes: bool) -> Result<bool> {
    Ok(!gather(context, &context.team_world(), u8::from(yes))?.contains(&0))
}
