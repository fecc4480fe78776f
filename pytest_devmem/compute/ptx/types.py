"""PTX's fundamental types."""

from typing import NamedTuple


class Type(NamedTuple):
    """A type such as `u32`, and the LLVM type that holds its values."""

    name: str
    bits: int
    llvm: str

    @property
    def size(self) -> int:
        """The bytes that a value takes in memory."""
        return (self.bits + 7) // 8

    @property
    def signed(self) -> bool:
        """Whether this is a signed integer type."""
        return self.name[0] == "s"

    @property
    def is_integer(self) -> bool:
        """Whether this is a signed or an unsigned integer type."""
        return self.name[0] in "su"

    @property
    def is_half(self) -> bool:
        """Whether this is a 16-bit float, or a pair of them. LLVM holds these as integers."""
        return "f16" in self.name


_ALL = [
    *(Type(f"{kind}{bits}", bits, f"i{bits}") for kind in "bsu" for bits in (8, 16, 32, 64)),
    Type("b128", 128, "i128"),
    Type("pred", 1, "i1"),
    Type("f16", 16, "i16"),
    Type("bf16", 16, "i16"),
    Type("f16x2", 32, "i32"),
    Type("bf16x2", 32, "i32"),
    Type("f32", 32, "float"),
    Type("f64", 64, "double"),
]
TYPES = {type_.name: type_ for type_ in _ALL}

PRED, U32, U64, F32 = (TYPES[name] for name in ("pred", "u32", "u64", "f32"))
