//! How a Rust function becomes one of `farput.h`.
//!
//! [`c_functions`] exports each function, and also spells out its C prototype from the Rust types.
//! The test in `header.rs` compares those prototypes with the headers.

use std::ffi::{c_char, c_int, c_void};
use std::marker::PhantomData;

use super::error::{Failure, Result, Status, call};
use crate::Out;

/// Exports functions to C. One that returns `Result<()>` gives C a `farput_status`, and its error or
/// panic becomes the thread's last failure. Each may trust its pointers as far as the header says.
///
/// `#[first(expression)]` is a shortcut that is tried before the body. It gives `Some(())` if it has
/// done the call, and `None` if it has done nothing. It must not panic.
macro_rules! c_functions {
    ($($(#[first($shortcut:expr)])? fn $name:ident($($argument:ident: $type:ty),* $(,)?) -> $returns:ty $body:block)*) => {
        $(
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name(
                $($argument: $type),*
            ) -> <$returns as $crate::native::export::Returned>::C {
                use $crate::native::export::Returned;
                /// It stands apart so that a shortcut needs none of its stack and registers.
                $(#[inline(never)] #[doc = stringify!($shortcut)])?
                unsafe extern "C" fn in_full($($argument: $type),*) -> <$returns as Returned>::C {
                    <$returns as Returned>::run(stringify!($name), || $body)
                }
                $(if $crate::native::export::shortcut(|| $shortcut) {
                    return $crate::native::error::Status::Ok;
                })?
                // SAFETY: the caller's promises are passed on.
                unsafe { in_full($($argument),*) }
            }
        )*

        #[cfg(test)]
        pub(super) fn prototypes() -> Vec<String> {
            use $crate::native::export::{CType, Returned};
            vec![$({
                let arguments: &[String] = &[$(<$type>::declare(stringify!($argument))),*];
                let list = if arguments.is_empty() { "void".into() } else { arguments.join(",") };
                <$returns as Returned>::C::declare(&format!("{}({list})", stringify!($name)))
            }),*]
        }
    };
}

/// Tries a shortcut, and says whether it has done the call. A sanitiser learns of the order between
/// threads only from the full call.
#[inline(always)]
pub fn shortcut(attempt: impl FnOnce() -> Option<()>) -> bool {
    !farput_os::sanitizer::Ordered::is_needed() && attempt().is_some()
}

/// Defines a structure that the header has too, under the name `$c_name`.
macro_rules! c_struct {
    ($c_name:literal: struct $name:ident { $($field:ident: $type:ty),* $(,)? }) => {
        #[repr(C)]
        pub(super) struct $name {
            $($field: $type),*
        }

        $crate::native::export::c_types!($name = $c_name);

        #[cfg(test)]
        impl $name {
            pub(super) fn definition() -> String {
                use $crate::native::export::CType;
                let fields = [$(<$type>::declare(stringify!($field))),*].join(";");
                format!("typedef struct {0} {{ {fields}; }} {0};", $c_name)
            }
        }
    };
}

/// Gives Rust types their names in C.
macro_rules! c_types {
    ($($type:ty = $name:literal),* $(,)?) => {$(
        impl $crate::native::export::CType for $type {
            fn declare(name: &str) -> String {
                format!("{} {name}", $name)
            }
        }
    )*};
}

pub(super) use {c_functions, c_struct, c_types};

/// A type that may cross into C.
pub trait CType {
    /// C's declaration of `name` as one of these. It leaves out `const`.
    #[allow(dead_code, reason = "only the header's test calls it")]
    fn declare(name: &str) -> String;
}

c_types! {
    () = "void", c_void = "void", c_int = "int", u32 = "uint32_t", u64 = "uint64_t", usize = "size_t",
    i64 = "int64_t", f32 = "float", Status = "farput_status",
}

/// A pointer to a C string. It is a type of its own because `c_char` is `u8` on some targets.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Text(pub *const c_char);

c_types!(Text = "char*");

macro_rules! pointers {
    ($($pointer:ty),*) => {$(
        impl<T: CType> CType for $pointer {
            fn declare(name: &str) -> String {
                T::declare(&format!("*{name}"))
            }
        }
    )*};
}

pointers!(*const T, *mut T, Option<&T>, Out<T>);

impl<T: CType> CType for [T; 2] {
    fn declare(name: &str) -> String {
        T::declare(&format!("{name}[2]"))
    }
}

impl<const N: usize> CType for [u8; N] {
    fn declare(name: &str) -> String {
        format!("char {name}[{N}]")
    }
}

/// A Rust type whose values C names by an enumeration.
pub trait CEnum: Copy + 'static {
    const NAME: &'static str;
    /// The number of the first enumerator. The others follow it.
    const FIRST: c_int = 0;
    /// Each enumerator's name, without `FARPUT_`, and what it stands for.
    const VALUES: &'static [(&'static str, Self)];
}

/// Whatever C has passed as an enumerator of `T`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Enum<T>(c_int, PhantomData<T>);

impl<T: CEnum> Enum<T> {
    #[inline]
    pub fn known(self) -> Option<T> {
        T::VALUES.get(self.0.wrapping_sub(T::FIRST) as usize).map(|&(_, meaning)| meaning)
    }

    #[inline]
    pub fn get(self) -> Result<T> {
        self.known().ok_or_else(|| {
            Failure::invalid(format!("{} is not a {} of this version", self.0, T::NAME))
        })
    }
}

impl<T: CEnum> CType for Enum<T> {
    fn declare(name: &str) -> String {
        format!("{} {name}", T::NAME)
    }
}

/// What the body of a C function returns.
pub trait Returned: Sized {
    /// What C gets instead.
    type C: CType;

    fn run(name: &str, body: impl FnOnce() -> Self) -> Self::C;
}

impl Returned for Result<()> {
    type C = Status;

    #[inline]
    fn run(name: &str, body: impl FnOnce() -> Self) -> Status {
        call(name, body)
    }
}

impl<T: CType> Returned for T {
    type C = T;

    #[inline]
    fn run(_: &str, body: impl FnOnce() -> T) -> T {
        body()
    }
}
