//! This PE's part of a symmetric array.

use farput::{Context, Element, Symmetric};

use crate::{Outcome, ensure};

pub fn contents<T: Element>(pe: Context<'_>, array: &Symmetric<'_, T>) -> Outcome<Vec<T>> {
    let mut seen = vec![T::zeroed(); array.len()];
    pe.read(&mut seen, array)?;
    Ok(seen)
}

pub fn holding<'a, T: Element>(pe: Context<'a>, values: &[T]) -> Outcome<Symmetric<'a, T>> {
    let array = pe.alloc(values.len())?;
    pe.write(&array, values)?;
    Ok(array)
}

#[track_caller]
pub fn expect<T: Element + PartialEq>(
    pe: Context<'_>,
    array: &Symmetric<'_, T>,
    want: impl IntoIterator<Item = T>,
) -> Outcome {
    ensure(
        contents(pe, array)?.into_iter().eq(want),
        &format!("the array at {} is right", std::panic::Location::caller()),
    )
}
