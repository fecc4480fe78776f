"""The kernels behind `cupy.random.default_rng`, which come precompiled in CuPy's wheel.

CuPy's own methods run, and only the C++ functions that launch those kernels are replaced. As on
a card, the state lies in the bit generator's device array. Here that array starts with the seed
and the number of draws so far, so two generators that share it share one sequence.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, final

import numpy
from numpy.random import Generator

from pytest_devmem.card import doubts
from pytest_devmem.card.doubts import not_simulated, unsimulated
from pytest_devmem.card.simulated import StandIn
from pytest_devmem.compute.libraries.c_calls import mangled, raise_deferred, redirect
from pytest_devmem.compute.libraries.operands import Array, vector
from pytest_devmem.compute.libraries.runner import Runner
from pytest_devmem.compute.libraries.wrappers import guarded
from pytest_devmem.compute.views import view


class _Distribution(NamedTuple):
    result: str  # the type of its numbers
    parameters: tuple[str, ...]  # the type of each array that it takes
    draw: Callable[..., Any]  # takes a NumPy generator, the parameters and `size`


def _bits(numbers: Generator, size: int) -> Array:
    return numbers.integers(0, 2**32, size, numpy.uint32)


_DISTRIBUTIONS = {
    "raw": _Distribution("u4", (), _bits),
    "random_uniform": _Distribution("f8", (), Generator.random),
    "random_uniform_float": _Distribution(
        "f4", (), functools.partial(Generator.random, dtype=numpy.float32)
    ),
    "standard_normal": _Distribution("f8", (), Generator.standard_normal),
    "standard_normal_float": _Distribution("f4", (), Generator.standard_normal),
    "exponential": _Distribution("f8", (), Generator.standard_exponential),
    "standard_gamma": _Distribution("f8", ("f8",), Generator.standard_gamma),
    "beta": _Distribution("f8", ("f8", "f8"), Generator.beta),
    "geometric": _Distribution("i8", ("f8",), Generator.geometric),
    "logseries": _Distribution("i8", ("f8",), Generator.logseries),
    "poisson": _Distribution("i8", ("f8",), Generator.poisson),
    "hypergeometric": _Distribution("i8", ("i8", "i8", "i8"), Generator.hypergeometric),
    "binomial": _Distribution("i8", ("i8", "f8"), Generator.binomial),
}
_LAUNCH = "ippppp"  # the algorithm, the state and its size, the result and its size, the stream
_CHUNK = 1 << 16


def serve_generators(api: Any, bit_generator: Any, runner: Runner) -> None:
    """Serves every kernel of the module `api`, or else no draw from `bit_generator`."""
    kernels = _Kernels(runner)
    # CuPy calls each launch as a Python object. Version 13 drops its exception, so there it has
    # to be raised by a wrapper of each method, which hides the operands from the profiler.
    raises = not sys.modules["cupy"].__version__.startswith("13.")
    if not raises:
        for method in [name for name in vars(api.Generator) if not name.startswith("_")]:
            raise_deferred(api.Generator, method)
        raise_deferred(api, "random_raw")

    def serve(name: str, signatures: list[str], stand_in: StandIn, codes: str) -> bool:
        symbols = [mangled(name, signature) for signature in signatures]
        return redirect(api, symbols, guarded(f"Generator.{name}", stand_in), codes, raises=raises)

    seed = guarded("init_curand", kernels.seed)
    found = [redirect(api, [mangled("init_curand_generator", "ilmll")], seed, "ipzp")]
    raise_deferred(api, "init_curand")
    # CuPy 13 declares the bound and the mask of an interval as signed.
    narrow, wide = (functools.partial(kernels.interval, dtype) for dtype in ("u4", "u8"))
    found.append(serve("interval_32", ["illllljj", "illlllii"], narrow, _LAUNCH + "u"))
    found.append(serve("interval_64", ["illlllmm", "illlllll"], wide, _LAUNCH + "z"))
    for name, distribution in _DISTRIBUTIONS.items():
        arrays = len(distribution.parameters)
        scratch = name == "binomial"  # it has one more pointer, to a cache that is not needed
        signature = "illlll" + "l" * (arrays + scratch)
        sample = functools.partial(kernels.sample, name)
        found.append(serve(name, [signature], sample, _LAUNCH + "p" * arrays))
    if not all(found):  # each launch first asks for the state
        bit_generator.state = unsimulated("default_rng of this CuPy version")


@final
class _Kernels:
    """Each public method takes the parameters of the C++ functions that it stands in for.

    The seed and the count are no operands. They stay usable after a draw that was too large to
    compute, since no test can have seen the numbers that it would have used up.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def seed(self, algorithm: int, state: int, seed: int, threads: int) -> None:
        if threads:
            self._state(state)[...] = seed, 0

    def interval(self, dtype: str, algorithm: int, state: int, *rest: int) -> None:
        _, address, size, _, largest = rest
        out = vector(address, size, dtype)

        def draw(numbers: Generator, chunk: slice) -> Array:
            return numbers.integers(0, largest, out[chunk].size, out.dtype, endpoint=True)

        self._draw(algorithm, state, out, draw, [])

    def sample(self, name: str, algorithm: int, state: int, *rest: int) -> None:
        _, address, size, _, *descriptions = rest
        distribution = _DISTRIBUTIONS[name]
        out = vector(address, size, distribution.result)
        arrays = list(map(self._array, descriptions, distribution.parameters))

        def draw(numbers: Generator, chunk: slice) -> Any:
            parameters = [array.flat[chunk] for array in arrays]
            try:
                return distribution.draw(numbers, *parameters, size=out[chunk].size)
            except ValueError as error:  # CuPy does not check them, and a card gives junk or hangs
                raise not_simulated(f"drawing from {name} where {error}") from None

        self._draw(algorithm, state, out, draw, arrays)

    def _state(self, address: int) -> Array:
        return self._runner.checked(vector(address, 2, numpy.uint64))

    def _array(self, description: int, dtype: str) -> Array:
        """Reads CuPy's record of a parameter: address, number of axes, shape and strides."""
        head = self._runner.integers(description, 2)
        record = None if head is None else self._runner.integers(description, 2 + 2 * int(head[1]))
        if record is None:
            return self._runner.rest_of_block(description)  # being unknown, it keeps the draw out
        address, axes, *layout = record.tolist()
        return view(address, layout[:axes], dtype, layout[axes:])

    def _draw(
        self,
        algorithm: int,
        state: int,
        out: Array,
        draw: Callable[[Generator, slice], Any],
        parameters: list[Array],
    ) -> None:
        seed_and_count = self._state(state)

        def work() -> None:
            doubts.note_random_draw()
            numbers = numpy.random.default_rng([algorithm, *seed_and_count.tolist()])
            seed_and_count[1] += numpy.uint64(1)
            for start in range(0, out.size, _CHUNK):
                chunk = slice(start, start + _CHUNK)
                out[chunk] = draw(numbers, chunk)

        self._runner.run(work, reads=parameters, writes=[out])
