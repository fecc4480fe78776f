"""Workspace models: what cuDNN would ask PyTorch for. Pure functions, in bytes.

The figures for batch norm, recurrent layers and CTC follow the answers of cuDNN 9.19 and 9.24 to
their size queries. Convolutions and attention can only be sized on a card.
"""

from typing import NamedTuple

from pytest_devmem.card.workspaces.models import Workspace
from pytest_devmem.model.cards import Card

_KIB, _MIB = 1 << 10, 1 << 20


def _padded(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def convolution(converted: int) -> Workspace:
    """Tensor cores need channels last, so operands of `converted` bytes are copied to that order.

    An engine may take gigabytes more, but no job needs that: when memory is short, PyTorch goes on
    to one that takes less. So the estimate serves as the high bound.
    """
    return Workspace(converted, 0, converted, "cuDNN convolution")


class Attention(NamedTuple):
    """The shape of a fused attention."""

    heads: int  # of the queries, over the whole batch
    queries: int
    keys: int
    key_size: int
    value_size: int
    shares_keys: bool  # several heads of queries have one head of keys and values


def attention(shape: Attention) -> Workspace:
    """A fused kernel stores no scores. It needs a counter, or at most a float32 copy of its output.

    The copy is in whole tiles of 128 rows, which leaves a short query room to be split.
    """
    rows = shape.heads * _padded(shape.queries, 128)
    return Workspace(16, 0, rows * (shape.value_size + 2) * 4 + _MIB, "cuDNN attention")


def attention_backward(shape: Attention, stores_scores: bool) -> Workspace:
    """The engine's share, which is at most a float32 copy of each gradient for every head.

    Shared keys and values get a gradient for each head before the heads are summed. The
    deterministic kernel also stores the gradient of the scores.
    """
    queries, keys = _padded(shape.queries, 128), _padded(shape.keys, 128)
    widths = shape.key_size + shape.value_size
    usual = shape.keys * widths if shape.shares_keys else 0
    most = queries * (shape.key_size + 2) + keys * widths
    if stores_scores:
        usual, most = usual + shape.queries * shape.keys, most + queries * keys
    return Workspace(shape.heads * usual * 2, 0, shape.heads * most * 4 + _MIB, "cuDNN attention")


def batch_norm(pixels: int, channels: int, itemsize: int, backward: bool) -> Workspace:
    """The channels-last kernel keeps two float32 sums for each channel and tile of pixels."""
    tile = 96 if backward else 160 if itemsize == 2 else 64

    def sums(tile: int) -> int:
        return _padded(pixels, tile) // tile * _padded(channels, 64) * 8

    return Workspace(sums(tile) + 2 * _KIB, 0, 2 * sums(64) + 64 * _KIB, "cuDNN batch norm")


def ctc_loss(steps: int, batch: int, classes: int, longest_label: int) -> Workspace:
    """The probabilities, and two tables over the label with a blank around each symbol."""
    tables = steps * batch * (classes + 2 * (2 * longest_label + 1)) * 4
    size = tables + batch * (3 * longest_label + 5) * 4
    return Workspace(size, 0, 2 * size, "cuDNN CTC loss")


def dropout_states(card: Card) -> int:
    """A generator of 48 B for every second thread that the card can hold."""
    return card.multiprocessors * card.threads_per_multiprocessor // 2 * 48


class Recurrent(NamedTuple):
    """A stack of recurrent layers. `gates` is 1 for a plain RNN, 3 for a GRU and 4 for an LSTM."""

    gates: int
    inputs: int
    hidden: int
    outputs: int  # less than `hidden` if an LSTM projects its state
    layers: int
    directions: int
    itemsize: int
    biased: bool = True
    drops: bool = False
    persistent: bool = False

    @property
    def projects(self) -> bool:
        """Whether each cell has a matrix that narrows its state."""
        return self.outputs != self.hidden

    @property
    def cells(self) -> int:
        """A cell is one layer in one direction."""
        return self.layers * self.directions

    def matrices(self, cell: int) -> list[tuple[int, int]]:
        """A cell's matrices in stored order: for its input, for its state, and the projection."""
        inputs = self.inputs if cell < self.directions else self.directions * self.outputs
        shapes = [(self.hidden, inputs)] * self.gates + [(self.hidden, self.outputs)] * self.gates
        return [*shapes, (self.outputs, self.hidden)] if self.projects else shapes

    def matrix_offset(self, cell: int, index: int = 0) -> int:
        """The matrices of all cells come first in the weights, with no padding."""
        earlier = [shape for other in range(cell) for shape in self.matrices(other)]
        shapes = earlier + self.matrices(cell)[:index]
        return sum(rows * columns for rows, columns in shapes) * self.itemsize

    def bias_offset(self, cell: int, index: int = 0) -> int:
        """The biases follow, one for each matrix but the projection."""
        earlier = (cell * 2 * self.gates + index) * self.hidden if self.biased else 0
        return self.matrix_offset(self.cells) + earlier * self.itemsize

    @property
    def weight_bytes(self) -> int:
        """The size of all matrices and biases."""
        return self.bias_offset(self.cells)


def recurrent_reserve(stack: Recurrent, steps: int, batch: int, tokens: int) -> int:
    """What training keeps for the backward pass: gates, inner outputs, and dropout's bit masks."""
    state, gaps = stack.cells * stack.hidden, (stack.layers - 1) * stack.directions
    parts = [count * state for count in {1: [1], 3: [6], 4: [4, 1]}[stack.gates]]
    parts.append(gaps * stack.hidden)
    if stack.projects:
        parts += [state, stack.cells * stack.outputs]
    size = sum(_padded(tokens * items * stack.itemsize, 32) for items in parts)
    if stack.drops:
        size += gaps * _padded(steps * batch * stack.directions * stack.outputs, 256) // 8
    return size + 256


def recurrent(stack: Recurrent, steps: int, batch: int, tokens: int, training: bool) -> Workspace:
    """One layer's gates or gradients, a copy of the matrices, and 8 MiB for each cell's GEMMs.

    `tokens` is less than `steps * batch` for packed sequences. A stack with one direction works on
    256 steps at a time.
    """
    state = stack.directions * stack.hidden * stack.itemsize
    widest = stack.directions * max(stack.inputs * stack.itemsize, state)
    both_ways = stack.directions == 2
    chunk = steps * batch if both_ways else min(steps, 256) * batch
    gates = stack.gates * state * min(tokens, chunk)
    copies = (2 * both_ways + stack.projects + stack.drops) * state
    gradients = widest + state if training else 0
    widened = stack.directions * stack.gates * stack.hidden * 8 if stack.persistent else 0
    matrices = stack.matrix_offset(stack.cells)
    fixed = stack.cells * 8 * _MIB + matrices
    states = stack.cells * 6 * batch * stack.hidden * stack.itemsize
    usual = states + max(gates + copies * tokens, gradients * tokens) + widened * tokens
    per_token = copies + stack.drops * widest + gradients + 2 * widened
    most = states + stack.gates * state * chunk + per_token * steps * batch
    most += matrices if stack.persistent else 0
    return Workspace(fixed + usual, fixed, fixed + 2 * most + _MIB, "cuDNN recurrent layer")
