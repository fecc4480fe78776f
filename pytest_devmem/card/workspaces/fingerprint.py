"""Identifies the workspace models, so that a baseline can tell our changes from the user's."""

import zlib

from pytest_devmem.card.workspaces import cudnn, cufft, cusolver, models
from pytest_devmem.model.cards import CARDS

# Raise this when estimates change in a way that the samples below cannot show, as when a
# stand-in passes other arguments to its model.
_REVISION = 2
_SIZES = (1, 1000, 4097, 2**20, 10**8 + 7)


def fingerprint() -> str:
    """A checksum of the models' estimates for a range of sizes."""
    groups = (_cupy_estimates, _fft_estimates, _solver_estimates, _torch_estimates)
    estimates = [size for group in groups for items in _SIZES for size in group(items)]
    return f"{zlib.crc32(repr([_REVISION, *estimates]).encode()):08x}"


def _fft_estimates(items: int) -> list[int]:
    return [
        cufft.plan(3, shape, complex_size, real).estimate
        for shape in ([items], [131, items], [items, 262])
        for complex_size in (8, 16)
        for real in (False, True)
    ]


def _solver_estimates(items: int) -> list[int]:
    problems = (
        cusolver.Problem("S", items, items, k=items, nrhs=5, batch=3),
        cusolver.Problem("D", items, 64, k=64, nrhs=5, batch=3, econ=0),
        cusolver.Problem("Z", 64, items, k=64, nrhs=5, side=1),
    )
    return [cusolver.workspace(name, p).estimate for name in cusolver.ITEMS for p in problems]


def _cupy_estimates(items: int) -> list[int]:
    card = CARDS["h100"]
    samples = (
        models.cub_reduce(card, items, 8),
        models.cub_segmented_reduce(),
        models.cub_scan(items, 8),
        models.cub_histogram(card, items, 4, 1000),
        models.cub_histogram(card, items, 1, 10),
        models.thrust_radix_sort(items, 4, 8),
        models.thrust_merge_sort(items, 16, 8),
        models.sparse_product(items, 8),
        models.cusparse(items),
    )
    return [sample.estimate for sample in samples]


def _torch_estimates(items: int) -> list[int]:
    attention = cudnn.Attention(12, items, 2 * items, 64, 32, shares_keys=True)
    stack = cudnn.Recurrent(4, 100, 300, 200, layers=3, directions=2, itemsize=2, drops=True)
    samples = (
        models.recognisable(cudnn.convolution(items)),
        models.recognisable(cudnn.attention(attention)),
        cudnn.attention_backward(attention, stores_scores=True),
        cudnn.batch_norm(items, 100, 2, backward=False),
        cudnn.batch_norm(items, 100, 4, backward=True),
        cudnn.ctc_loss(items, 8, 30, 20),
        cudnn.recurrent(stack, items, 8, 6 * items, training=True),
    )
    reserve = cudnn.recurrent_reserve(stack, items, 8, 6 * items)
    return [reserve, *(sample.estimate for sample in samples)]
