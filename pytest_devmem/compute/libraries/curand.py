"""cuRAND's generators, behind `cupy.random.rand`, `RandomState` and the like.

The numbers come from cuRAND's own generators for the host, which need no driver and are
documented to give the same sequences as those on a card.
"""

import ctypes
import functools
from typing import Any, final

import numpy

from pytest_devmem.card import doubts
from pytest_devmem.card.doubts import not_simulated
from pytest_devmem.card.simulated import StandIn
from pytest_devmem.compute.libraries.operands import vector
from pytest_devmem.compute.libraries.runner import Runner
from pytest_devmem.compute.libraries.wrappers import Handles, Routines
from pytest_devmem.compute.wheels import CURAND, file_in

_FIRST_QUASI_RANDOM_TYPE = 200
# For each function that draws, the type of its numbers and the C type of its parameters.
_DRAWS: dict[str, tuple[str, Any]] = {
    "generate": ("u4", None),
    "generateLongLong": ("u8", None),
    "generatePoisson": ("u4", ctypes.c_double),
    "generateUniform": ("f4", None),
    "generateUniformDouble": ("f8", None),
    "generateNormal": ("f4", ctypes.c_float),
    "generateNormalDouble": ("f8", ctypes.c_double),
    "generateLogNormal": ("f4", ctypes.c_float),
    "generateLogNormalDouble": ("f8", ctypes.c_double),
}


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(str(file_in(CURAND, "libcurand.so.*")))


def _call(name: str, *arguments: object) -> None:
    """Calls the C function behind the function of that name in CuPy's wrapper."""
    __tracebackhide__ = True
    if status := _library()[f"curand{name[0].upper()}{name[1:]}"](*arguments):
        from cupy_backends.cuda.libs.curand import CURANDError

        raise CURANDError(status)


@final
class _Generator:
    """One of cuRAND's generators for the host."""

    in_step = True  # A card's generator runs ahead by each draw that is left out here.

    def __init__(self, algorithm: int) -> None:
        self.pointer = ctypes.c_void_p()
        _call("createGeneratorHost", ctypes.byref(self.pointer), algorithm)


@final
class Curand(Routines):
    """Each public method stands in for the function of that name in CuPy's wrapper."""

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        self._generators: Handles[_Generator] = Handles()

    def find(self, name: str) -> StandIn | None:
        """The stand-in for a function of the wrapper."""
        return functools.partial(self._draw, name) if name in _DRAWS else super().find(name)

    def createGenerator(self, algorithm: int) -> int:
        if algorithm >= _FIRST_QUASI_RANDOM_TYPE:
            raise not_simulated("a quasi-random generator of cuRAND")
        return self._generators.add(_Generator(algorithm))

    def destroyGenerator(self, handle: int) -> None:
        if generator := self._generators.pop(handle, None):
            _call("destroyGenerator", generator.pointer)

    def setPseudoRandomGeneratorSeed(self, handle: int, seed: int) -> None:
        generator = self._generators[handle]
        _call("setPseudoRandomGeneratorSeed", generator.pointer, ctypes.c_uint64(int(seed)))

    def setGeneratorOffset(self, handle: int, offset: int) -> None:
        generator = self._generators[handle]
        _call("setGeneratorOffset", generator.pointer, ctypes.c_uint64(offset))
        generator.in_step = True

    def setGeneratorOrdering(self, handle: int, ordering: int) -> None:
        _call("setGeneratorOrdering", self._generators[handle].pointer, ordering)

    def _draw(self, name: str, handle: int, address: int, count: int, *parameters: float) -> None:
        __tracebackhide__ = True
        if "Normal" in name and count % 2:  # CuPy's wrapper raises this type of error.
            raise ValueError(f"cuRAND can only generate an even number of normals, not {count}")
        generator, (dtype, parameter_type) = self._generators[handle], _DRAWS[name]
        was_in_step, generator.in_step = generator.in_step, False

        def work() -> None:
            __tracebackhide__ = True
            target = ctypes.c_void_p(address), ctypes.c_size_t(count)
            _call(name, generator.pointer, *target, *map(parameter_type, parameters))
            generator.in_step = was_in_step
            if not was_in_step:
                doubts.note_random_draw()

        self._runner.run(work, writes=[vector(address, count, numpy.dtype(dtype))])
