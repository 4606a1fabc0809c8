//! The host's large reductions on a device heap, which run as a kernel.

use std::sync::Arc;
use std::time::Duration;

use farput::gpu::{CompileError, Cpu, Platform};
use farput::{Builder, Reduction, bf16};

use crate::Outcome;
use crate::arrays::{expect, holding};
use crate::form::Form;
use farput_test_support::altered::Altered;

/// The reductions finish although all the driver's copies are blocked, which shows that no data
/// passes through the CPU.
pub fn reductions(builder: &Builder, form: &Form) -> Outcome {
    const EACH: usize = 40_003;
    let gpu: Arc<dyn Platform> = match form {
        Form::Gpu(cuda, _) => cuda.clone(),
        Form::Cpu(_) => Arc::new(Cpu),
    };
    let mut altered = Altered::new(&gpu);
    if !form.is_gpu() {
        altered.compiler = Some(|| match super::on_cpu() {
            Ok(kernels) => Ok(Box::new((**kernels).clone())),
            Err(error) => Err(CompileError::Rejected(error.to_string())),
        });
    }
    let copies = altered.kernel.clone();
    let value = |pe: usize, at: usize| bf16::from_f32(((at * 37 + pe * 101) % 997) as f32 / 7.0);
    let sum = |at: usize| bf16::from_f32((0..3).map(|pe| value(pe, at).to_f32()).sum());
    let outcome = builder.clone().platform(Arc::new(altered)).spawn(3, |job| {
        let (pe, world) =
            (job.context().within(Duration::from_secs(20)), job.context().team_world());
        let array = holding(pe, &Vec::from_iter((0..3 * EACH).map(|at| value(pe.pe(), at))))?;
        let block = pe.alloc::<bf16>(EACH)?;
        let held = (pe.pe() == 0).then(|| copies.write());
        pe.barrier_all()?;
        pe.reduce_scatter(&world, &block, &array, Reduction::Sum)?;
        pe.reduce(&world, &array, &array, Reduction::Sum)?;
        drop(held);
        expect(pe, &block, (pe.pe() * EACH..).take(EACH).map(sum))?;
        expect(pe, &array, (0..3 * EACH).map(sum))
    });
    outcome.map(drop)
}
