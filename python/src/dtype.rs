//! Element types, as DLPack describes them.

use std::ffi::CStr;
use std::fmt;

use farput::untyped::DataType;

/// DLPack's `DLDataType`. It also describes types that farput can only copy, such as `bool`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Dtype {
    /// The kind of number: one of the constants below, or a small float's.
    pub code: u8,
    /// The width of one lane.
    pub bits: u8,
    /// It is 1, except for vector types.
    pub lanes: u16,
}

/// Each type's name in NumPy or PyTorch, its format in the buffer protocol, and its type in farput.
type Row = (Dtype, &'static str, Option<&'static CStr>, Option<DataType>);

const TYPES: [Row; 17] = [
    (Dtype::new(Dtype::FLOAT, 32), "float32", Some(c"f"), Some(DataType::F32)),
    (Dtype::new(Dtype::FLOAT, 64), "float64", Some(c"d"), Some(DataType::F64)),
    (Dtype::new(Dtype::INT, 64), "int64", Some(c"l"), Some(DataType::I64)),
    (Dtype::new(Dtype::UINT, 64), "uint64", Some(c"L"), Some(DataType::U64)),
    (Dtype::new(Dtype::INT, 32), "int32", Some(c"i"), Some(DataType::I32)),
    (Dtype::new(Dtype::UINT, 32), "uint32", Some(c"I"), Some(DataType::U32)),
    (Dtype::new(Dtype::INT, 16), "int16", Some(c"h"), Some(DataType::I16)),
    (Dtype::new(Dtype::UINT, 16), "uint16", Some(c"H"), Some(DataType::U16)),
    (Dtype::new(Dtype::INT, 8), "int8", Some(c"b"), Some(DataType::I8)),
    (Dtype::new(Dtype::UINT, 8), "uint8", Some(c"B"), Some(DataType::U8)),
    (Dtype::new(Dtype::FLOAT, 16), "float16", Some(c"e"), Some(DataType::F16)),
    (Dtype::new(Dtype::BFLOAT, 16), "bfloat16", None, Some(DataType::Bf16)),
    (Dtype::new(Dtype::BOOL, 8), "bool", Some(c"?"), None),
    (Dtype::new(Dtype::COMPLEX, 64), "complex64", Some(c"Zf"), None),
    (Dtype::new(Dtype::COMPLEX, 128), "complex128", Some(c"Zd"), None),
    (Dtype::new(10, 8), "float8_e4m3fn", None, None),
    (Dtype::new(12, 8), "float8_e5m2", None, None),
];

impl Dtype {
    /// The code of signed integers.
    pub const INT: u8 = 0;
    /// The code of unsigned integers.
    pub const UINT: u8 = 1;
    /// The code of IEEE's floats.
    pub const FLOAT: u8 = 2;
    /// The code of `bfloat16`.
    pub const BFLOAT: u8 = 4;
    /// The code of complex numbers, whose bits are those of both parts.
    pub const COMPLEX: u8 = 5;
    /// The code of `bool`.
    pub const BOOL: u8 = 6;

    /// A type of one lane.
    pub const fn new(code: u8, bits: u8) -> Self {
        Self { code, bits, lanes: 1 }
    }

    /// The type that NumPy or PyTorch calls `name`, such as "float32".
    pub fn named(name: &str) -> Option<Self> {
        TYPES.iter().find(|row| row.1 == name).map(|row| row.0)
    }

    /// The type of a buffer whose elements have this `format` and `size`, in this machine's byte order.
    pub fn of_format(format: &[u8], size: usize) -> Option<Self> {
        let code = match format {
            [b'@' | b'=' | b'<', rest @ ..] => return Self::of_format(rest, size),
            [b'b' | b'h' | b'i' | b'l' | b'q' | b'n'] => Self::INT,
            [b'B' | b'H' | b'I' | b'L' | b'Q' | b'N' | b'c'] => Self::UINT,
            [b'e' | b'f' | b'd'] => Self::FLOAT,
            [b'Z', b'f' | b'd'] => Self::COMPLEX,
            [b'?'] => Self::BOOL,
            _ => return None,
        };
        Some(Self::new(code, u8::try_from(size * 8).ok()?))
    }

    /// The size of one element in bytes.
    #[inline]
    pub fn size(self) -> usize {
        (usize::from(self.bits) * usize::from(self.lanes)).div_ceil(8)
    }

    /// Its format in the buffer protocol, if that has one.
    pub fn format(self) -> Option<&'static CStr> {
        self.row()?.2
    }

    /// The type by which farput computes with it, if it can.
    pub fn number(self) -> Option<DataType> {
        self.row()?.3
    }

    fn row(self) -> Option<&'static Row> {
        TYPES.iter().find(|row| row.0 == self)
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.row() {
            Some(row) => f.write_str(row.1),
            None => write!(f, "DLPack's type {} of {} bytes", self.code, self.size()),
        }
    }
}
