"""The arrays behind a cuSPARSE call, whose size bounds its workspace."""

from collections.abc import Iterable

from pytest_devmem import _native

_MOST_DESCRIPTORS = 4096
_LEAST_ADDRESS = 1 << 32  # Anything lower is a count or a type.
_described: dict[int, set[_native.Extent]] = {}  # by descriptor, oldest first


def _blocks(arguments: Iterable[object]) -> set[_native.Extent]:
    found: set[_native.Extent] = set()
    for word in (each for each in arguments if isinstance(each, int)):
        if word in _described:
            found |= _described[word]
        elif _LEAST_ADDRESS <= word < 1 << 64 and (block := _native.gpu_block_at(word)):
            found.add(block)
    return found


def describe(descriptor: int, arguments: Iterable[object]) -> int:
    """Notes the arrays that a new descriptor was made from, and gives the descriptor back."""
    if len(_described) >= _MOST_DESCRIPTORS:
        del _described[next(iter(_described))]
    _described[descriptor] = _blocks(arguments)
    return descriptor


def size(arguments: Iterable[object]) -> int:
    """The bytes of the blocks that the arguments point into, directly or through descriptors."""
    return sum(block.size for block in _blocks(arguments))
