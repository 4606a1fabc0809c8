//! The reductions that take their element type as a value.

use farput::Reduction::{Max, Min, Sum};
use farput::untyped::DataType::I32;
use farput::untyped::communicator::{all_reduce, reduce, reduce_scatter};

use super::Member;
use crate::Outcome;
use crate::arrays::{expect, holding};
use crate::form::Rig;
use crate::streams::untyped::bytes;

/// Two PEs run it.
pub fn reductions(rig: &Rig<'_>) -> Outcome {
    let (pe, me) = (rig.job.context(), rig.job.context().pe());
    let (team, source) = (pe.team_world(), holding(pe, &[[-3, 1], [2, 5]][me])?);
    let [all, root, own] = [2, 2, 1].map(|len| pe.alloc_zeroed::<i32>(len));
    let (all, root, own, from) = (all?, root?, own?, bytes(&source).into());
    Member::new(rig, &team)?.run(|on| {
        all_reduce(&on, bytes(&all).into(), from, I32, Min)?;
        reduce(&on, bytes(&root).into(), from, I32, Max, 1)?;
        reduce_scatter(&on, bytes(&own).into(), from, I32, Sum)
    })?;
    expect(pe, &all, [-3, 1])?;
    expect(pe, &root, [[0, 0], [2, 5]][me]).and(expect(pe, &own, [[-1, 6][me]]))
}
