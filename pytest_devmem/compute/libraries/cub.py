"""CUB's reductions, scans and histograms.

CuPy's own code checks the arguments and allocates the results, and the dry run sizes the scratch.
Only the last C++ call, which would launch the kernels, is replaced.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, final

import numpy

from pytest_devmem.card.cupy.standins import ignore
from pytest_devmem.card.doubts import unsimulated
from pytest_devmem.card.simulated import StandIn
from pytest_devmem.compute.libraries.c_calls import mangled, raise_deferred, redirect
from pytest_devmem.compute.libraries.operands import Array, DType, strided, vector
from pytest_devmem.compute.libraries.runner import Runner
from pytest_devmem.compute.libraries.wrappers import guarded

# By CuPy's own numbering of types and of operations.
_TYPES = "i1 u1 i2 u2 i4 u4 i8 u8 f2 f4 f8 c8 c16 bool bfloat16".split()
_REDUCTIONS: dict[int, numpy.ufunc] = {
    0: numpy.add,
    1: numpy.minimum,
    2: numpy.maximum,
    7: numpy.multiply,
}
_POSITIONS: dict[int, Callable[[Array], Any]] = {3: numpy.argmin, 4: numpy.argmax}
_SCANS: dict[int, numpy.ufunc] = {5: numpy.add, 6: numpy.multiply}
_CHUNK = 1 << 16  # items handled at a time, which bounds the host's scratch


class _Entry(NamedTuple):
    """A C++ function of CuPy's that launches CUB's kernels."""

    name: str
    parameters: str  # mangled, from the input on. Its query of the scratch's size has them too.
    stand_in: StandIn
    codes: str  # for the trampoline, from the input on

    def serve(self, cub: Any, label: str) -> bool:
        """False if this version of CuPy has no such function."""
        launch = mangled(self.name, f"PvRmS_{self.parameters}")
        query = mangled(f"{self.name}_get_workspace_size", f"Pv{self.parameters}")
        # The query calls the launch with no scratch, and so would compute as well. It is given
        # the answer 0 in its place, which the dry run replaces with its model.
        return redirect(cub, [query], ignore, "") and redirect(
            cub, [launch], guarded(label, self.stand_in), "pp" + self.codes
        )


def serve_cub(cub: Any, runner: Runner) -> None:
    """Makes the functions of `cupy.cuda.cub` compute. Any that it cannot reach is unsimulated."""
    calls, stream = _Cub(runner), "P11CUstream_st"
    segmented = "cub_device_segmented_reduce"
    entries = {
        "device_reduce": [_Entry("cub_device_reduce", f"S_i{stream}ii", calls.reduce, "ppipii")],
        "device_segmented_reduce": [
            _Entry(segmented, f"S_ii{stream}ii", calls.reduce_segments, "ppiipii")
        ],
        "device_scan": [_Entry("cub_device_scan", f"S_i{stream}ii", calls.scan, "ppipii")],
        "device_histogram": [
            _Entry("cub_device_histogram_even", f"S_iiim{stream}i", calls.even, "ppiiizpi"),
            _Entry("cub_device_histogram_range", f"S_iS_m{stream}i", calls.ranged, "ppipzpi"),
        ],
    }
    for name, functions in entries.items():
        if all(function.serve(cub, f"cub.{name}") for function in functions):
            raise_deferred(cub, name)
        else:
            setattr(cub, name, unsimulated(f"cub.{name} of this CuPy version"))
    if hasattr(cub, "device_csrmv"):  # CuPy 13 has it, but uses it only before CUDA 11
        cub.device_csrmv = unsimulated("cub.device_csrmv")


def _chunks(length: int, size: int = _CHUNK) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, length, size))


def _accumulator(dtype: DType) -> DType:
    """CUB combines items in a tree. One by one, that accuracy takes a wider type."""
    return dtype if dtype.kind in "biu" else numpy.dtype(complex if dtype.kind == "c" else float)


@final
class _Cub:
    """Each method takes the parameters of the C++ function that it stands in for."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def reduce(
        self, scratch: int, size: int, x: int, y: int, count: int, stream: int, op: int, kind: int
    ) -> None:
        if op not in _POSITIONS:
            self.reduce_segments(scratch, size, x, y, 1, count, stream, op, kind)
            return
        # The result is a pair of position and value, of which CuPy takes only the first.
        items, position = vector(x, count, _TYPES[kind]), vector(y, 1, numpy.int32)
        self._runner.run(
            lambda: position.fill(_POSITIONS[op](items)), reads=[items], writes=[position]
        )

    def reduce_segments(
        self,
        scratch: int,
        size: int,
        x: int,
        y: int,
        segments: int,
        length: int,
        stream: int,
        op: int,
        kind: int,
    ) -> None:
        items = strided(x, [segments, length], _TYPES[kind], [length, 1])
        results = vector(y, segments, items.dtype)
        # NumPy sums its own types pairwise, but bfloat16 one item after another.
        dtype = _accumulator(items.dtype) if items.dtype.kind == "V" else items.dtype

        def work() -> None:
            results[...] = _REDUCTIONS[op].reduce(items, axis=1, dtype=dtype)

        self._runner.run(work, reads=[items], writes=[results])

    def scan(
        self, scratch: int, size: int, x: int, y: int, count: int, stream: int, op: int, kind: int
    ) -> None:
        items, results = vector(x, count, _TYPES[kind]), vector(y, count, _TYPES[kind])

        def work() -> None:
            carry = None
            for chunk in _chunks(count):
                values = items[chunk].astype(_accumulator(items.dtype))
                if carry is not None:
                    values[0] = _SCANS[op](carry, values[0])
                values = _SCANS[op].accumulate(values, dtype=values.dtype)
                results[chunk], carry = values, values[-1]

        self._runner.run(work, reads=[items], writes=[results])

    def even(
        self,
        scratch: int,
        size: int,
        x: int,
        y: int,
        levels: int,
        lower: int,
        upper: int,
        count: int,
        stream: int,
        kind: int,
    ) -> None:
        def bins_of(samples: Array) -> Array:
            inside = samples[(samples >= lower) & (samples < upper)].astype(numpy.int64)
            return (inside - lower) * (levels - 1) // (upper - lower)

        self._count(vector(x, count, _TYPES[kind]), vector(y, levels - 1, numpy.int64), bins_of)

    def ranged(
        self,
        scratch: int,
        size: int,
        x: int,
        y: int,
        levels: int,
        bins: int,
        count: int,
        stream: int,
        kind: int,
    ) -> None:
        items = vector(x, count, _TYPES[kind])
        edges = vector(bins, levels, float if items.dtype.kind in "biu" else items.dtype)

        def bins_of(samples: Array) -> Array:
            found = numpy.searchsorted(edges, samples, side="right") - 1
            return found[(found >= 0) & (found < levels - 1)]

        self._count(items, vector(y, levels - 1, numpy.int64), bins_of, edges)

    def _count(
        self, items: Array, counts: Array, bins_of: Callable[[Array], Array], *edges: Array
    ) -> None:
        def work() -> None:
            counts.fill(0)
            for chunk in _chunks(items.size, max(_CHUNK, counts.size)):
                counts[...] += numpy.bincount(bins_of(items[chunk]), minlength=counts.size)

        self._runner.run(work, reads=[items, *edges], writes=[counts])
