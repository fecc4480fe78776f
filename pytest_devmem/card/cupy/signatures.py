"""What a kernel's source says about it, read with no compiler."""

import re
from typing import NamedTuple

_COMMENTS = re.compile(r"/\*.*?\*/|//[^\n]*", re.DOTALL)
_TEMPLATE_ARGUMENTS = re.compile(r"<[^<>]*>")
_WIDE = re.compile(r"\b(long long|size_t|u?int64_t|u?intptr_t|ptrdiff_t)\b")
_POINTER_CAST = re.compile(r"reinterpret_cast|\*\s*\)\s*[\w(]")


class Signature(NamedTuple):
    """A kernel's parameters, as far as they matter to a run that does not compute."""

    written: tuple[int, ...]  # the parameters that lead to memory it may write
    anywhere: bool  # it takes bare pointers, or its parameters could not be read
    parameters: int = 0  # how many it has, or 0 if they could not be read


def read_signature(source: str, name: str) -> Signature:
    """Where the source is unclear, the kernel is taken to write anywhere."""
    found = re.findall(
        rf"__global__[^;{{]*?\b{re.escape(name)}\s*\(([^()]*)\)", _COMMENTS.sub("", source)
    )
    if len(found) != 1:
        return Signature((), True)
    text = found[0]
    while "<" in text and (shorter := _TEMPLATE_ARGUMENTS.sub("", text)) != text:
        text = shorter
    if "#" in text or "<" in text or "..." in text:
        return Signature((), True)
    written, generated = [], "CIndexer" in text
    for index, parameter in enumerate(text.split(",")):
        # CuPy's generated loop only reads `_raw_` inputs. Others are open to the user's code.
        read_only = "const" in parameter.split() and ("_raw_" in parameter or "*" in parameter)
        if not read_only and ("CArray" in parameter or "*" in parameter):
            written.append(index)
    # A pointer can also be made from a number, in the kernel or in any function that it calls.
    anywhere = not generated or bool(_POINTER_CAST.search(source) and _WIDE.search(source))
    count = 0 if text.strip() in ("", "void") else text.count(",") + 1
    return Signature(tuple(written), anywhere, count)
