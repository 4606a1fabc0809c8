//! What safe code cannot do with symmetric handles. Each program fails for the one reason given.
//!
//! Used rightly, the same calls compile:
//!
//! ```
//! # fn program(pe: farput_core::Context<'_>) -> farput_core::Result<()> {
//! let (mut array, mut data) = (pe.alloc::<u64>(4)?, vec![1]);
//! pe.resize(&mut array, 9)?;
//! pe.batch(|batch| batch.put(array.slice(1..)?, &data, 0))?;
//! pe.batch(|batch| batch.get(&mut data, &array, 0))?;
//! pe.xor(array.at(1), data[0], 0)?;
//! pe.lock(array.at(0))?.unlock()?;
//! pe.sync(&pe.split_2d(&pe.team_world(), 2)?.0.active_set(0, 0, 1)?)?;
//! pe.p(array.at(0), 1, 0)?;
//! pe.free(array)
//! # }
//! ```
//!
//! An array cannot be used after it is freed.
//!
//! ```compile_fail,E0382
//! # fn program(pe: farput_core::Context<'_>) -> farput_core::Result<()> {
//! let array = pe.alloc::<u8>(1)?;
//! pe.free(array)?;
//! pe.p(array.at(0), 1, 0)
//! # }
//! ```
//!
//! Nor through a slice that was taken before.
//!
//! ```compile_fail,E0505
//! # fn program(pe: farput_core::Context<'_>) -> farput_core::Result<()> {
//! let array = pe.alloc::<u8>(4)?;
//! let part = array.slice(1..)?;
//! pe.free(array)?;
//! pe.put(part, &[1], 0)
//! # }
//! ```
//!
//! A variable does not outlive a resize, which may move its array.
//!
//! ```compile_fail,E0502
//! # fn program(pe: farput_core::Context<'_>) -> farput_core::Result<()> {
//! let mut array = pe.alloc::<u8>(1)?;
//! let first = array.at(0);
//! pe.resize(&mut array, 9)?;
//! pe.p(first, 1, 0)
//! # }
//! ```
//!
//! Symmetric memory is never a plain reference.
//!
//! ```compile_fail,E0608
//! # fn program(pe: farput_core::Context<'_>) -> farput_core::Result<()> {
//! let array = pe.alloc::<u8>(1)?;
//! let _first: &u8 = &array[0];
//! Ok(())
//! # }
//! ```
//!
//! It holds no type of which a peer could write an invalid value.
//!
//! ```compile_fail,E0277
//! # fn program(pe: farput_core::Context<'_>) -> farput_core::Result<()> {
//! pe.alloc::<bool>(1).map(drop)
//! # }
//! ```
//!
//! A value must have its variable's type.
//!
//! ```compile_fail,E0308
//! # fn program(pe: farput_core::Context<'_>) -> farput_core::Result<()> {
//! let array = pe.alloc::<u8>(1)?;
//! pe.p(array.at(0), 1_u64, 0)
//! # }
//! ```
//!
//! Bitwise atomics do not take floats.
//!
//! ```compile_fail,E0277
//! # fn program(pe: farput_core::Context<'_>) -> farput_core::Result<()> {
//! let array = pe.alloc::<f32>(1)?;
//! pe.xor(array.at(0), 1.0, 0)
//! # }
//! ```
//!
//! The source of a put in flight cannot be changed.
//!
//! ```compile_fail,E0506
//! # fn program(pe: farput_core::Context<'_>) -> farput_core::Result<()> {
//! let (array, mut data) = (pe.alloc::<u8>(1)?, [1]);
//! pe.batch(|batch| {
//!     batch.put(&array, &data, 0)?;
//!     data[0] = 2;
//!     Ok(())
//! })
//! # }
//! ```
//!
//! Nor can it be freed.
//!
//! ```compile_fail,E0597
//! # fn program(pe: farput_core::Context<'_>) -> farput_core::Result<()> {
//! let array = pe.alloc::<u8>(1)?;
//! pe.batch(|batch| {
//!     let data = vec![1];
//!     batch.put(&array, &data, 0)
//! })
//! # }
//! ```
//!
//! The destination of a get in flight cannot be read.
//!
//! ```compile_fail,E0503
//! # fn program(pe: farput_core::Context<'_>) -> farput_core::Result<()> {
//! let (array, mut data) = (pe.alloc::<u8>(1)?, [0]);
//! pe.batch(|batch| {
//!     batch.get(&mut data, &array, 0)?;
//!     pe.p(array.at(0), data[0], 0)
//! })
//! # }
//! ```
//!
//! An array with an operation in flight cannot be freed.
//!
//! ```compile_fail,E0505
//! # fn program(pe: farput_core::Context<'_>) -> farput_core::Result<()> {
//! let array = pe.alloc::<u8>(1)?;
//! pe.batch(|batch| {
//!     batch.put(&array, &[1], 0)?;
//!     pe.free(array)
//! })
//! # }
//! ```
//!
//! A lock's word cannot be freed while the lock is held.
//!
//! ```compile_fail,E0505
//! # fn program(pe: farput_core::Context<'_>) -> farput_core::Result<()> {
//! let word = pe.alloc_zeroed::<u64>(1)?;
//! let _guard = pe.lock(word.at(0))?;
//! pe.free(word)
//! # }
//! ```
//!
//! A team cannot be destroyed while an active set shares its state.
//!
//! ```compile_fail,E0505
//! # fn program(pe: farput_core::Context<'_>) -> farput_core::Result<()> {
//! let (row, _) = pe.split_2d(&pe.team_world(), 2)?;
//! let set = row.active_set(0, 0, 1)?;
//! drop(row);
//! pe.sync(&set)
//! # }
//! ```
