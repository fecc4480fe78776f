"""The arithmetic of NCCL's reductions."""

import functools
from collections.abc import Sequence

import torch

from pytest_devmem.compute.torch.cpu_calls import scratch_work

# By ncclDataType_t, and by ncclRedOp_t
_TYPES = """
    int8 uint8 int32 uint32 int64 uint64 float16 float32 float64 bfloat16 float8_e4m3fn
    float8_e5m2""".split()
_SUM, _PRODUCT, _MAX, _MIN, _MEAN = range(5)
_PIECE = 1 << 18  # bytes. Widening a whole share would take up to eight times its size.
_OPS = {_PRODUCT: torch.mul, _MAX: torch.maximum, _MIN: torch.minimum}


def reduce(shares: Sequence[bytes], times: int, kind: int, op: int, factor: bytes) -> bytes:
    """Each share stands for `times` ranks, and is first multiplied by `factor`, if there is one."""
    dtype = getattr(torch, _TYPES[kind])
    wide = torch.float64 if dtype.is_floating_point else torch.int64

    def load(data: bytes, start: int = 0) -> torch.Tensor:
        return torch.frombuffer(bytearray(data[start : start + _PIECE]), dtype=dtype).to(wide)

    def piece(start: int) -> bytes:
        total = functools.reduce(_OPS.get(op, torch.add), (load(each, start) for each in shares))
        if op == _SUM:
            total = total * times * (load(factor) if factor else 1)
        elif op == _PRODUCT:
            total = total**times
        elif op == _MEAN:
            total = total / len(shares) if dtype.is_floating_point else total // len(shares)
        return bytes(total.to(dtype).view(torch.uint8).numpy())

    with scratch_work():
        return b"".join(map(piece, range(0, len(shares[0]), _PIECE)))
