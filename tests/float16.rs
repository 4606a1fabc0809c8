//! Reductions of 16-bit floats on the host.

use farput::{Number, Reduction, bf16, f16};

type Apply = fn(f32, f32) -> f32;

/// Three PEs reduce values whose sums would differ if each step were rounded.
fn rounds_once<T: Number>(narrow: fn(f32) -> T, widen: fn(T) -> f32) {
    let value = |pe: usize, at: usize| narrow(((at * 37 + pe * 101) % 997) as f32 / 7.0 - 60.0);
    let operators: [(Reduction, Apply); 3] = [
        (Reduction::Sum, |a, b| a + b),
        (Reduction::Product, |a, b| a * b),
        (Reduction::Min, f32::min),
    ];
    let outcome = farput::spawn(3, |job| {
        let (pe, world) = (job.context(), job.context().team_world());
        // The first goes in one exchange, and the second in several tiles.
        for len in [9, 60_003] {
            let (from, to) = (pe.alloc::<T>(len)?, pe.alloc::<T>(len)?);
            let mut data: Vec<T> = (0..len).map(|at| value(pe.pe(), at)).collect();
            pe.write(&from, &data)?;
            for (reduction, apply) in operators {
                let total = |at| (0..3).map(|pe| widen(value(pe, at))).reduce(apply).map(narrow);
                let want: Vec<f32> = (0..len).filter_map(total).map(widen).collect();
                pe.reduce(&world, &to, &from, reduction)?;
                pe.read(&mut data, &to)?;
                assert!(data.iter().map(|&got| widen(got)).eq(want.iter().copied()));
                pe.reduce_scatter(&world, &to, &from, reduction)?;
                pe.read(&mut data, &to)?;
                let own = want.chunks(len / 3).nth(pe.pe()).unwrap();
                assert!(own.iter().zip(&data).all(|(&want, &got)| widen(got) == want));
            }
            assert!(pe.reduce(&world, &to, &from, Reduction::Xor).is_err());
        }
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn both_formats_are_rounded_once() {
    rounds_once(f16::from_f32, f16::to_f32);
    rounds_once(bf16::from_f32, bf16::to_f32);
}
