//! Structures that Rust shares with device code. They are defined once, here in Rust, and the
//! device header's copies are generated from these descriptions.

/// A field of one or more 64-bit words.
#[derive(Clone, Copy, Debug)]
pub struct Field {
    /// Its name.
    pub name: &'static str,
    /// Its offset in bytes.
    pub offset: usize,
    /// Its size in words.
    pub words: usize,
    /// Its type, as the source spells it.
    pub type_name: &'static str,
}

/// A `repr(C)` structure of nothing but 64-bit words.
pub trait Shared: Sized {
    /// Its name, in Rust and in the header.
    const NAME: &'static str;
    /// Its fields, in order.
    const FIELDS: &'static [Field];
}

/// Defines a structure and its [`Shared`] description.
#[macro_export]
macro_rules! shared_struct {
    ($(#[$meta:meta])* $vis:vis struct $name:ident {
        $($(#[doc = $doc:literal])* $field_vis:vis $field:ident: $type:ty,)*
    }) => {
        $(#[$meta])*
        #[repr(C)]
        $vis struct $name {
            $($(#[doc = $doc])* $field_vis $field: $type,)*
        }

        impl $crate::queue::layout::Shared for $name {
            const NAME: &'static str = stringify!($name);
            const FIELDS: &'static [$crate::queue::layout::Field] = &[$($crate::queue::layout::Field {
                name: stringify!($field),
                offset: core::mem::offset_of!($name, $field),
                words: size_of::<$type>() / 8,
                type_name: stringify!($type),
            }),*];
        }
    };
}

/// Defines constants, and a table of their names and values from which a header can be generated.
#[macro_export]
macro_rules! shared_constants {
    ($table:ident: $($(#[doc = $doc:literal])* $name:ident = $value:expr;)*) => {
        $($(#[doc = $doc])*
        #[doc = ""]
        #[doc = concat!("The device header has `", stringify!($name), "` too.")]
        pub const $name: u64 = $value;)*
        /// The constants above, for generating the device header.
        pub const $table: &[(&str, u64)] = &[$((stringify!($name), $name)),*];
    };
}
