"""cuDNN's recurrent layers, and the fused cells of LSTM and GRU."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from pytest_devmem.card import doubts
from pytest_devmem.compute.torch.stand_ins.table import dropout_mask, gradients, stands_in

_LAYERS = (torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru)  # by cudnnRNNMode_t
_LSTM = 2
# cuDNN keeps a generator of its own for the dropout between layers, which PyTorch seeds.
_dropout_seeds = torch.Generator()


class _Stack(NamedTuple):
    """The settings that both passes take, in their order."""

    mode: int
    hidden_size: int
    projected_size: int
    layers: int
    batch_first: bool
    rate: float
    training: bool
    bidirectional: bool
    batch_sizes: list[int]

    @property
    def drops(self) -> bool:
        return bool(self.training and self.rate and self.layers > 1)

    def run(self, stride: int, seed: int, x: Any, hidden: Any, cell: Any, *weights: Any) -> Any:
        """Gives the output and the last states. `stride` is the number of weights in one cell."""
        directions, states = 1 + self.bidirectional, []
        settings = stride >= 4, 1, 0.0, self.training, self.bidirectional
        for layer in range(self.layers):
            if layer and self.drops:
                x = x * dropout_mask(x.shape, self.rate, seed + layer)
            own = slice(layer * directions, (layer + 1) * directions)
            first = (hidden[own], cell[own]) if self.mode == _LSTM else hidden[own]
            cells = weights[own.start * stride : own.stop * stride]
            if self.batch_sizes:
                sizes = torch.tensor(self.batch_sizes, device="cpu")
                x, *last = _LAYERS[self.mode](x, sizes, first, cells, *settings)
            else:
                x, *last = _LAYERS[self.mode](x, first, cells, *settings, self.batch_first)
            states.append(last)
        return x, *map(torch.cat, zip(*states, strict=True))


@stands_in("_cudnn_init_dropout_state")
def _seed_dropout(rate: float, training: bool, seed: int, **_: Any) -> Any:
    _dropout_seeds.manual_seed(seed)
    return ...


@stands_in("_cudnn_rnn", ignored="dropout_state")
def _rnn(x: Any, weights: Any, stride: int, _flat: Any, *rest: Any, **_: Any) -> Any:
    stack, seed = _Stack(*rest[2:11]), 0
    if stack.drops:
        doubts.note_random_draw()
        seed = int(torch.randint(1 << 31, (), generator=_dropout_seeds, device="cpu"))
    output, hidden, *cell = stack.run(stride, seed, x, *rest[:2], *weights)

    def keep_seed(reserve: Any) -> None:
        reserve[:8].view(torch.int64).fill_(seed)

    return output, hidden, cell[0] if cell else ..., keep_seed if stack.drops else ..., ...


@stands_in("_cudnn_rnn_backward", ignored="weight_buf output dropout_state")
def _rnn_backward(x: Any, weights: Any, stride: int, _flat: None, *rest: Any) -> Any:
    stack, reserve = _Stack(*rest[6:15]), rest[16]
    seed = int(reserve[:8].view(torch.int64)) if stack.drops else 0
    inputs = x, *rest[:2], *weights
    found = gradients(lambda *leaves: stack.run(stride, seed, *leaves), inputs, rest[3:6])
    return *found[:3], found[3:]


def _with_bias(gates: Any, bias: Any) -> Any:
    return gates if bias is None else gates + bias


def _lstm_step(gates: Any, cell: Any) -> Sequence[Any]:
    admitted, kept, candidate, shown = gates.chunk(4, 1)
    cell = kept.sigmoid() * cell + admitted.sigmoid() * candidate.tanh()
    return shown.sigmoid() * cell.tanh(), cell


@stands_in("_thnn_fused_lstm_cell")
def _lstm_cell(of_x: Any, of_hidden: Any, cell: Any, x_bias: Any = None, bias: Any = None) -> Any:
    gates = _with_bias(of_x, x_bias) + _with_bias(of_hidden, bias)
    return *_lstm_step(gates, cell), gates


@stands_in("_thnn_fused_lstm_cell_backward_impl")
def _lstm_cell_backward(
    of_hidden: Any, of_cell: Any, cell: Any, _: Any, gates: Any, *__: Any
) -> Any:
    by_gates, by_cell = gradients(_lstm_step, [gates, cell], [of_hidden, of_cell])
    return by_gates, by_cell, by_gates.sum(0)


def _gru_step(saved: Any) -> Sequence[Any]:
    reset, update, of_x, of_hidden, hidden = saved.chunk(5, 1)
    return [(of_x + reset.sigmoid() * of_hidden).tanh().lerp(hidden, update.sigmoid())]


@stands_in("_thnn_fused_gru_cell")
def _gru_cell(of_x: Any, of_hidden: Any, hidden: Any, x_bias: Any = None, bias: Any = None) -> Any:
    x, h = _with_bias(of_x, x_bias).chunk(3, 1), _with_bias(of_hidden, bias).chunk(3, 1)
    saved = torch.cat([x[0] + h[0], x[1] + h[1], x[2], h[2], hidden], 1)
    return *_gru_step(saved), saved


@stands_in("_thnn_fused_gru_cell_backward")
def _gru_cell_backward(grad: Any, saved: Any, has_bias: bool) -> Any:
    reset, update, of_x, of_hidden, hidden = gradients(_gru_step, [saved], [grad])[0].chunk(5, 1)
    by_x, by_hidden = torch.cat([reset, update, of_x], 1), torch.cat([reset, update, of_hidden], 1)
    return by_x, by_hidden, hidden, by_x.sum(0), by_hidden.sum(0)
