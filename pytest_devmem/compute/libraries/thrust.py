"""Thrust's sorts. All are stable, sort along the last axis, and put NaN last."""

import functools
import math
from collections.abc import Sequence
from typing import Any, final

import numpy

from pytest_devmem.card.simulated import StandIn
from pytest_devmem.compute.libraries.operands import Array, DType, strided, vector
from pytest_devmem.compute.libraries.runner import Runner
from pytest_devmem.compute.libraries.wrappers import guarded


def serve_thrust(thrust: Any, runner: Runner) -> None:
    """Wraps the dry run's stand-ins, which allocate the modelled scratch."""
    sorts = _Sorts(runner)
    for name in ("sort", "argsort", "lexsort"):
        compute = guarded(f"thrust.{name}", getattr(sorts, name))
        setattr(thrust, name, functools.partial(_serve, name, getattr(thrust, name), compute))


def _serve(name: str, allocate: StandIn, compute: StandIn, dtype: DType, *rest: Any) -> None:
    __tracebackhide__ = True
    if dtype.kind not in "biufc" and dtype.name != "bfloat16":
        # These are the errors of CuPy's wrapper, for a type that Thrust was not compiled for.
        if name == "lexsort":
            raise TypeError(f"Sorting keys with dtype '{dtype}' is not supported")
        raise NotImplementedError(f"Sorting arrays with dtype '{dtype}' is not supported")
    allocate(dtype, *rest)
    compute(dtype, *rest)


@final
class _Sorts:
    """Each method takes the parameters of its namesake in `cupy.cuda.thrust`."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def sort(
        self, dtype: DType, data: int, keys: int, shape: Sequence[int], descending: bool = False
    ) -> None:
        items = _rows(data, shape, dtype)

        def work() -> None:
            if descending or dtype.kind == "V":
                items[...] = numpy.take_along_axis(items, _order(items, descending), axis=1)
            else:
                items.sort(kind="stable" if _ties_may_differ(items) else None)

        self._runner.run(work, updates=[items])

    def argsort(
        self,
        dtype: DType,
        indices: int,
        data: int,
        keys: int,
        shape: Sequence[int],
        descending: bool = False,
    ) -> None:
        items, order = _rows(data, shape, dtype), _rows(indices, shape, numpy.dtype(numpy.intp))
        # Thrust also sorts the items, but they are a copy that CuPy throws away.
        self._runner.run(
            lambda: numpy.copyto(order, _order(items, descending)), reads=[items], writes=[order]
        )

    def lexsort(self, dtype: DType, indices: int, keys: int, k: int, n: int) -> None:
        items, order = _rows(keys, (k, n), dtype), vector(indices, n, numpy.intp)

        def work() -> None:
            order[...] = numpy.lexsort(_comparable(items)) if k else numpy.arange(n)

        self._runner.run(work, reads=[items], writes=[order])


def _rows(address: int, shape: Sequence[int], dtype: DType) -> Array:
    return strided(address, [math.prod(shape[:-1]), shape[-1]], dtype, [shape[-1], 1])


def _ties_may_differ(items: Array) -> bool:
    """Zeros have two signs, and NaNs many forms. Without those, the quick unstable sort will do."""
    return items.dtype.kind == "c" or (items.dtype.kind == "f" and not (abs(items) > 0).all())


def _comparable(items: Array) -> Array:
    """NumPy's sort has no rule for a NaN in bfloat16."""
    return items.astype(numpy.float32) if items.dtype.kind == "V" else items


def _order(items: Array, descending: bool) -> Array:
    keys = _comparable(items)
    if descending:  # mirrored keys keep both the order of ties and the NaNs at the end
        keys = ~keys if keys.dtype.kind in "biu" else -keys
    return numpy.argsort(keys, axis=1, kind="stable")
