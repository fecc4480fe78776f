"""cuRAND's generators, behind `cupy.random.rand`, `RandomState` and the like.

The numbers follow the same distributions as a card's, and a seed repeats them, but they are not
the same numbers. So every draw is noted in the test's scope.
"""

import functools
from collections.abc import Callable
from typing import Any, final

import numpy
from numpy.random import PCG64, Generator

from pytest_devmem.card import doubts
from pytest_devmem.card.doubts import not_simulated
from pytest_devmem.card.simulated import StandIn
from pytest_devmem.compute.libraries.operands import Array, vector
from pytest_devmem.compute.libraries.runner import Runner
from pytest_devmem.compute.libraries.wrappers import Handles, Routines
from pytest_devmem.measure import scope

_FIRST_QUASI_RANDOM_TYPE = 200  # Sobol sequences, which are defined number by number
_CHUNK = 1 << 16  # numbers drawn at a time, which bounds the host's scratch


def note_draws_by_kernels(random_state: Any) -> None:
    """`RandomState` draws most distributions with kernels of its own, and not with cuRAND.

    Those run as any kernel does, but the smallest error of rounding can change which samples they
    reject. Each launch moves the seed on, through a method that CuPy 14 has renamed.
    """
    name = "_get_seed" if hasattr(random_state, "_get_seed") else "_update_seed"
    advance = getattr(random_state, name)

    @functools.wraps(advance)
    def note_and_advance(self: object, size: int) -> Any:
        if scope.current().computes:
            doubts.note_random_draw()
        return advance(self, size)

    setattr(random_state, name, note_and_advance)


def _check_even(out: Array) -> None:
    if out.size % 2:  # CuPy's wrapper raises this type of error
        raise ValueError(f"cuRAND can only generate an even number of normals, not {out.size}")


@final
class _Stream:
    """What one cuRAND generator holds."""

    def __init__(self, algorithm: int) -> None:
        self.algorithm, self.seed, self.offset = algorithm, 0, 0
        self._numbers: Generator | None = None

    def restart(self) -> None:
        self._numbers = None

    def numbers(self) -> Generator:
        if self._numbers is None:
            self._numbers = Generator(PCG64([self.algorithm, self.seed]).advance(self.offset))
        return self._numbers


@final
class Curand(Routines):
    """Each public method stands in for the function of that name in CuPy's wrapper."""

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        self._streams: Handles[_Stream] = Handles()

    def find(self, name: str) -> StandIn | None:
        """The stand-in for a function of the wrapper."""
        dtype = numpy.float64 if name.endswith("Double") else numpy.float32
        floating: dict[str, StandIn] = {
            "generateUniform": self._uniform,
            "generateNormal": self._normal,
            "generateLogNormal": self._log_normal,
        }
        if draw := floating.get(name.removesuffix("Double")):
            return lambda generator, address, count, *parameters: draw(
                generator, vector(address, count, dtype), *map(float, parameters)
            )
        return super().find(name)

    def createGenerator(self, algorithm: int) -> int:
        if algorithm >= _FIRST_QUASI_RANDOM_TYPE:
            raise not_simulated("a quasi-random generator of cuRAND")
        return self._streams.add(_Stream(algorithm))

    def destroyGenerator(self, generator: int) -> None:
        self._streams.pop(generator, None)

    def setPseudoRandomGeneratorSeed(self, generator: int, seed: int) -> None:
        self._streams[generator].seed = int(numpy.uint64(seed))
        self._streams[generator].restart()

    def setGeneratorOffset(self, generator: int, offset: int) -> None:
        self._streams[generator].offset = offset
        self._streams[generator].restart()

    def generate(self, generator: int, address: int, count: int) -> None:
        self._bits(generator, vector(address, count, numpy.uint32))

    def generateLongLong(self, generator: int, address: int, count: int) -> None:
        self._bits(generator, vector(address, count, numpy.uint64))

    def generatePoisson(self, generator: int, address: int, count: int, lam: float) -> None:
        out = vector(address, count, numpy.uint32)
        self._draw(generator, out, lambda numbers, n: numbers.poisson(lam, n))

    def _bits(self, generator: int, out: Array) -> None:
        end = 256**out.itemsize
        self._draw(generator, out, lambda numbers, n: numbers.integers(0, end, n, out.dtype))

    def _uniform(self, generator: int, out: Array) -> None:
        # cuRAND leaves out 0 and includes 1, the other way round from NumPy.
        self._draw(generator, out, lambda numbers, n: 1 - numbers.random(n, out.dtype))

    def _normal(self, generator: int, out: Array, mean: float, deviation: float) -> None:
        _check_even(out)
        self._draw(generator, out, lambda numbers, n: mean + deviation * numbers.standard_normal(n))

    def _log_normal(self, generator: int, out: Array, mean: float, deviation: float) -> None:
        def draw(numbers: Generator, count: int) -> Array:
            return numpy.exp(mean + deviation * numbers.standard_normal(count))

        _check_even(out)
        self._draw(generator, out, draw)

    def _draw(self, generator: int, out: Array, draw: Callable[[Generator, int], Array]) -> None:
        stream = self._streams[generator]

        def work() -> None:
            doubts.note_random_draw()
            for start in range(0, out.size, _CHUNK):
                chunk = out[start : start + _CHUNK]
                chunk[...] = draw(stream.numbers(), chunk.size)

        self._runner.run(work, writes=[out])
