"""The three fused kernels of attention: flash, memory-efficient and cuDNN's.

Each leaves the seed of its dropout in its first Philox result, for its backward pass. Their sums of
exponentials stay unknown, since the backward passes here start again from the inputs.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from pytest_devmem.compute.torch.stand_ins.table import dropout_mask, gradients, stands_in

_UNREAD = "out logsumexp cum_seq_q cum_seq_k philox_offset"
_FUSED = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
Draw = Callable[[], Any]


class _Attention(NamedTuple):
    rate: float
    causal: bool
    scale: float | None
    seed: int
    ends_align: bool = False  # Flash attention lines the last query up with the last key.

    def run(self, query: Any, key: Any, value: Any, bias: Any = None) -> list[Any]:
        if query.is_nested:
            rows = zip(query.unbind(), key.unbind(), value.unbind(), strict=True)
            outputs = [self.run(*(each[None] for each in row))[0][0] for row in rows]
            return [torch._nested_tensor_from_tensor_list(outputs)]
        groups = query.shape[1] // key.shape[1]
        if groups > 1:
            key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
        rows, columns = query.shape[2], key.shape[2]
        shift = columns - rows if self.ends_align else 0
        # The public function would obey the test's choice of backends.
        is_fused = not (self.rate or (self.causal and shift)) and query.shape[3] == value.shape[3]
        if is_fused and not (bias is not None and bias.requires_grad):
            inputs = (each.contiguous() for each in (query, key, value))
            return [_FUSED(*inputs, 0.0, self.causal, attn_mask=bias, scale=self.scale)[0]]
        scores = query @ key.mT * (query.shape[3] ** -0.5 if self.scale is None else self.scale)
        if self.causal:
            scores = scores + query.new_full((rows, columns), -torch.inf).triu(1 + shift)
        weights = torch.ops.aten._safe_softmax(scores if bias is None else scores + bias, -1)
        if self.rate:
            weights = weights * dropout_mask(weights.shape, self.rate, self.seed)
        return [weights @ value]


def _seed(rate: float, draw: Draw) -> int:
    return draw().initial_seed() >> 1 if rate else 0


def _stored(seed: int, shape: Sequence[int] = ()) -> Any:
    return torch.full(shape, seed, dtype=torch.int64, device="cpu")


def _loaded(rate: float, seed: Any) -> int:
    return int(seed.flatten()[0].item()) if rate else 0


@stands_in("_scaled_dot_product_flash_attention")
def _flash(*arguments: Any, scale: float | None = None, draw: Draw) -> Any:
    rate, causal = _options(arguments[3:])
    seed = _seed(rate, draw)
    (output,) = _Attention(rate, causal, scale, seed, ends_align=True).run(*arguments[:3])
    return output, None, ..., ..., ..., ..., _stored(seed, [2]), ..., None


def _options(given: tuple[Any, ...]) -> tuple[Any, ...]:
    """The rate of dropout and `is_causal`. PyTorch leaves out those that have their defaults."""
    return (*given, *(0.0, False)[len(given) :])[:2]


@stands_in("_scaled_dot_product_flash_attention_backward", ignored=_UNREAD)
def _flash_backward(grad: Any, *arguments: Any, scale: float | None = None) -> Any:
    rate, causal, seed, _ = arguments[-4:]
    attention = _Attention(rate, causal, scale, _loaded(rate, seed), ends_align=True)
    return gradients(attention.run, arguments[:3], [grad])


@stands_in("_scaled_dot_product_efficient_attention")
def _efficient(*arguments: Any, scale: float | None = None, draw: Draw) -> Any:
    rate, causal = _options(arguments[5:])
    seed = _seed(rate, draw)
    (output,) = _Attention(rate, causal, scale, seed).run(*arguments[:4])
    return output, None, _stored(seed), ...


@stands_in("_scaled_dot_product_efficient_attention_backward", ignored=_UNREAD)
def _efficient_backward(grad: Any, *arguments: Any, scale: float | None = None, **_: Any) -> Any:
    *inputs, bias = arguments[:4]
    seed, _unread, rate, wanted = arguments[6:10]
    causal = any(arguments[10:])
    attention = _Attention(rate, causal, scale, _loaded(rate, seed))
    if wanted[3]:
        return gradients(attention.run, [*inputs, bias], [grad])
    return *gradients(functools.partial(attention.run, bias=bias), inputs, [grad]), None


@stands_in("_scaled_dot_product_cudnn_attention")
def _cudnn(*arguments: Any, scale: float | None = None, draw: Draw) -> Any:
    output, _, seed, _ = _efficient(*arguments, scale=scale, draw=draw)
    return output, None, ..., ..., ..., ..., seed, ..., None


@stands_in("_scaled_dot_product_cudnn_attention_backward", ignored=_UNREAD)
def _cudnn_backward(grad: Any, *arguments: Any, scale: float | None = None, **_: Any) -> Any:
    seed, bias, (rate, causal) = arguments[5], arguments[7], arguments[-2:]
    attention = _Attention(rate, causal, scale, _loaded(rate, seed))
    return gradients(functools.partial(attention.run, bias=bias), arguments[:3], [grad])
