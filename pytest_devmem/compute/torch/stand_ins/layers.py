"""Norms, losses, dropout and the other single layers. Half precision arrives as float32."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from pytest_devmem.compute.torch.stand_ins.table import gradients, stands_in

_aten = torch.ops.aten
_BILINEAR_WITH_ZEROS = (0, 0, True)  # the one kind of sampling that PyTorch gives to cuDNN
_MAX = 2  # a mode of embedding_bag


@stands_in("native_batch_norm _native_batch_norm_legit")
def _batch_norm(
    x: Any, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *rest: float
) -> Any:
    """In evaluation a card gives back the running statistics, and the CPU gives nothing."""
    results = torch.native_batch_norm(x, weight, bias, mean, variance, training, *rest)
    return results if training else (results[0], mean, (variance + rest[1]).rsqrt())


@stands_in("cudnn_batch_norm")
def _cudnn_batch_norm(*arguments: Any) -> Any:
    return *torch.native_batch_norm(*arguments), ...


@stands_in("cudnn_batch_norm_backward", ignored="running_mean running_var reserveSpace")
def _cudnn_batch_norm_backward(x: Any, grad: Any, weight: Any, *rest: Any) -> Any:
    *statistics, epsilon, _ = rest
    return _aten.native_batch_norm_backward(grad, x, weight, *statistics, True, epsilon, [True] * 3)


@stands_in("_fused_rms_norm")
def _rms_norm(x: Any, shape: list[int], weight: Any, epsilon: float | None) -> Any:
    epsilon = torch.finfo(x.dtype).eps if epsilon is None else epsilon
    scale = (x.square().mean([*range(-len(shape), 0)], keepdim=True) + epsilon).rsqrt()
    return x * scale if weight is None else x * scale * weight, scale


@stands_in("_fused_rms_norm_backward")
def _rms_norm_backward(grad: Any, x: Any, shape: list[int], scale: Any, weight: Any, _: Any) -> Any:
    normed, weighted = x * scale, grad if weight is None else grad * weight
    along = (weighted * normed).mean([*range(-len(shape), 0)], keepdim=True)
    return (weighted - normed * along) * scale, (grad * normed).reshape(-1, *shape).sum(0)


@stands_in("_softmax")
def _softmax(x: Any, dim: int, half_to_float: bool) -> Any:
    return x.softmax(dim)


@stands_in("_log_softmax")
def _log_softmax(x: Any, dim: int, half_to_float: bool) -> Any:
    return x.log_softmax(dim)


@stands_in("log_sigmoid_backward", ignored="buffer")
def _log_sigmoid_backward(grad: Any, x: Any, buffer: None) -> Any:
    return grad * (-x).sigmoid()


@stands_in("native_dropout")
def _dropout(x: Any, rate: float, training: bool | None, *, draw: Callable[[], Any]) -> Any:
    kept = torch.rand(x.shape, generator=draw(), device="cpu") >= rate
    return x * kept * (1 / (1 - rate) if rate < 1 else 0), kept


@stands_in("cudnn_grid_sampler")
def _grid_sampler(x: Any, grid: Any) -> Any:
    return torch.grid_sampler_2d(x, grid, *_BILINEAR_WITH_ZEROS)


@stands_in("cudnn_grid_sampler_backward")
def _grid_sampler_backward(x: Any, grid: Any, grad: Any) -> Any:
    return _aten.grid_sampler_2d_backward(grad, x, grid, *_BILINEAR_WITH_ZEROS, [True, True])


@stands_in("_cudnn_ctc_loss _cudnn_ctc_loss.Tensor")
def _ctc_loss(scores: Any, *rest: Any) -> Any:
    labels, steps, lengths, blank, _, zero_infinity = rest

    def losses(scores: Any) -> Any:
        return [functional.ctc_loss(scores, labels, steps, lengths, blank, "none", zero_infinity)]

    return losses(scores)[0], gradients(losses, [scores], [1])[0]


@stands_in("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(weight: Any, indices: Any, offsets: Any, *rest: Any) -> Any:
    """A card always gives each index's bag and each bag's size, which its backward pass reads."""
    output, _, _, largest = _aten._embedding_bag(weight, indices, offsets, *rest)
    positions = torch.arange(len(indices), dtype=offsets.dtype, device="cpu")
    bags = torch.searchsorted(offsets.contiguous(), positions, right=True) - 1
    padding = rest[5] if len(rest) > 5 else -1
    sizes = bags[indices != padding].bincount(minlength=len(offsets))
    return output, bags, sizes, largest if rest[1:2] == (_MAX,) else ...


@stands_in("histc")
def _histogram(x: Any, *bins_and_range: Any) -> Any:
    """Only a card takes integers, as a mixture of experts gives it."""
    return torch.histc(x if x.is_floating_point() else x.double(), *bins_and_range)


@stands_in("mm.dtype bmm.dtype mm.dtype_out bmm.dtype_out")
def _product(left: Any, right: Any, dtype: Any, out: Any = None) -> Any:
    return torch.matmul(left, right, out=out)


@stands_in("addmm.dtype baddbmm.dtype addmm.dtype_out baddbmm.dtype_out")
def _added_product(added: Any, left: Any, right: Any, dtype: Any, **options: Any) -> Any:
    return (torch.addmm if left.dim() == 2 else torch.baddbmm)(added, left, right, **options)
