"""Reads a graph that was described to cuDNN's backend, and says what its workspace would be."""

import math
from typing import NamedTuple, final

from pytest_devmem.card.doubts import not_simulated
from pytest_devmem.card.workspaces import cudnn
from pytest_devmem.card.workspaces.models import Workspace
from pytest_devmem.model.cards import Card

ITEM_SIZES = {0: 4, 1: 8, 2: 2, 3: 1, 4: 4, 6: 1, 9: 2}  # by cudnnDataType_t
_FLOAT, _DOUBLE = 0, 1

# cudnnBackendAttributeName_t
_OPERATIONS = 801
_DATA_TYPE, _DIMENSIONS, _STRIDES, _RAGGED_OFFSETS = 901, 902, 903, 913
_LEFT, _RIGHT, _PRODUCT = 1520, 1521, 1522
_QUERIES, _KEYS, _VALUES = 2800, 2801, 2802
# cudnnBackendDescriptorType_t. Each pass of a convolution has the names of its three operands.
_CONVOLUTIONS = {10: (703, 704, 705), 11: (715, 716, 717), 12: (709, 710, 711)}
_MATMUL, _ATTENTION = 19, 41


class Engine(NamedTuple):
    """One way to run a graph. cudnn-frontend adds `frontend` bytes of its own to the workspace."""

    workspace: Workspace
    frontend: int = 0
    tensor_cores: bool = False


@final
class Descriptor:
    """A tensor, an operation, a plan or any other object of the backend."""

    engine: Engine | None = None
    executed: int | None = None  # the last plan that ran with these pointers

    def __init__(self, kind: int) -> None:
        self.kind = kind
        self.numbers: dict[int, list[int]] = {}
        self.links: dict[int, list[Descriptor]] = {}

    def link(self, name: int) -> "Descriptor":
        """The one descriptor that an attribute refers to."""
        return self.links[name][0]

    @property
    def shape(self) -> list[int]:
        """A tensor's dimensions."""
        return self.numbers[_DIMENSIONS]

    @property
    def data_type(self) -> int:
        """A tensor's cudnnDataType_t."""
        return self.numbers[_DATA_TYPE][0]

    @property
    def nbytes(self) -> int:
        """The size of a dense copy of a tensor."""
        return math.prod(self.shape) * ITEM_SIZES[self.data_type]


def choose_engine(graph: Descriptor, card: Card, fallback: bool) -> Engine:
    """The engine that the heuristics would offer, or the one for when that cannot be used."""
    operations = graph.links[_OPERATIONS]
    first = operations[0]
    if names := _CONVOLUTIONS.get(first.kind):
        return _convolution([first.link(name) for name in names], card, fallback)
    linked = [link for each in operations for links in each.links.values() for link in links]
    if any(_RAGGED_OFFSETS in tensor.links for tensor in linked):
        raise not_simulated("cuDNN's attention over sequences of several lengths")
    if fused := [each for each in operations if each.kind == _ATTENTION]:
        queries, keys, values = (fused[0].link(name).shape for name in (_QUERIES, _KEYS, _VALUES))
        return Engine(cudnn.attention(_attention(queries, keys[1], keys[2], values[3])))
    products = [each for each in operations if each.kind == _MATMUL]
    if len(products) not in (2, 5):
        raise not_simulated("a cuDNN graph that is not a convolution or attention")
    return _composite_attention(products)


def _convolution(operands: list[Descriptor], card: Card, fallback: bool) -> Engine:
    data_type = operands[0].data_type
    has_tf32 = card.capability >= (8, 0)
    if fallback:
        return Engine(Workspace(0, 0, 0, ""))
    if data_type == _DOUBLE or (data_type == _FLOAT and not has_tf32):
        return Engine(cudnn.convolution(0))
    converted = sum(each.nbytes for each in operands if each.numbers[_STRIDES][1] != 1)
    return Engine(cudnn.convolution(converted), tensor_cores=True)


def _attention(queries: list[int], key_heads: int, keys: int, value_size: int) -> cudnn.Attention:
    batch, heads, length, key_size = queries
    return cudnn.Attention(batch * heads, length, keys, key_size, value_size, key_heads != heads)


def _composite_attention(products: list[Descriptor]) -> Engine:
    """Attention as a chain of operations: two products forward, and five backward.

    The first product is of the queries and the transposed keys, and the second is as wide as the
    values. The last of the five is the gradient of the queries.
    """
    queries, keys = products[0].link(_LEFT).shape, products[0].link(_RIGHT).shape
    shape = _attention(queries, keys[1], keys[3], products[1].link(_PRODUCT).shape[3])
    if len(products) == 2:
        return Engine(cudnn.attention(shape))
    # The frontend sets aside a float32 sum for each row of scores. Unless the kernel is the
    # deterministic one, it also has the gradient of the queries accumulated in float32.
    gradient = products[-1].link(_PRODUCT)
    accumulated = gradient.data_type == _FLOAT
    frontend = shape.heads * shape.queries * 4 + (gradient.nbytes if accumulated else 0)
    return Engine(cudnn.attention_backward(shape, stores_scores=not accumulated), frontend)
