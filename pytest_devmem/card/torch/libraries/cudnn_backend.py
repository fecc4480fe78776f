"""cuDNN's backend, through which PyTorch runs convolutions and attention.

A graph of descriptors goes to the heuristics, which answer with a configuration of an engine. A
plan is made from that. Here each of these objects only passes the chosen `Engine` on to the next.
"""

import ctypes
import itertools
import threading
from typing import final

from pytest_devmem import _native
from pytest_devmem.card.doubts import not_simulated
from pytest_devmem.card.simulated import SimulatedCard
from pytest_devmem.card.torch.calls import Calls, Int, set_int, set_word
from pytest_devmem.card.torch.libraries import sizes
from pytest_devmem.card.torch.libraries.cudnn_graphs import Descriptor, Engine, choose_engine

# cudnnBackendAttributeType_t
_DATA_TYPE, _INT64, _MODE, _DESCRIPTOR = 1, 3, 8, 15
# cudnnBackendAttributeName_t
_HEURISTIC_MODE, _HEURISTIC_GRAPH, _HEURISTIC_RESULTS = 200, 201, 202
_ENGINE, _CONFIGURATION, _ENGINE_INDEX, _NUMERICAL_NOTES = 300, 401, 1301, 1303
_WORKSPACE_SIZES = (303, 402)  # of a configuration, and of a plan
_EMPTY_LISTS = (302, 1302, 1305)  # chosen knobs, possible knobs, and notes on behaviour
_ENGINE_COUNT, _SHARED_MEMORY = 802, 304
_FALLBACK_MODE, _TENSOR_CORE_NOTE = 2, 0


class _Thread(threading.local):
    timing_a_plan = False


@final
class _Backend:
    """Each public method stands in for the C function of that name."""

    def __init__(self, card: SimulatedCard) -> None:
        self._card, self._thread = card, _Thread()
        self._descriptors: dict[int, Descriptor] = {}
        self._handles = itertools.count(1)

    def cudnnBackendCreateDescriptor(self, kind: Int, result: int) -> None:
        handle = next(self._handles)
        self._descriptors[handle] = Descriptor(kind)
        set_word(result, handle)

    def cudnnBackendDestroyDescriptor(self, handle: int) -> None:
        self._descriptors.pop(handle, None)

    def cudnnBackendSetAttribute(
        self, handle: int, name: Int, kind: Int, count: int, source: int
    ) -> None:
        descriptor = self._descriptors[handle]
        if kind in (_DATA_TYPE, _MODE):
            descriptor.numbers[name] = list((ctypes.c_int * count).from_address(source))
        elif kind == _INT64:
            descriptor.numbers[name] = list((ctypes.c_int64 * count).from_address(source))
        elif kind == _DESCRIPTOR and count:
            descriptor.links[name] = self._listed(source, count)
            if name == _CONFIGURATION:
                descriptor.engine = descriptor.link(name).engine

    def cudnnBackendGetAttribute(
        self, handle: int, name: Int, kind: Int, room: int, count: int, target: int
    ) -> None:
        found = self._answer(self._descriptors[handle], name, target if room else 0)
        if count:
            set_word(count, found)

    def cudnnBackendExecute(self, library: int, plan: int, pointers: int) -> None:
        # Only `cudnn.benchmark` runs a plan twice on one pack of pointers: to warm up, and timed.
        pack = self._descriptors[pointers]
        self._thread.timing_a_plan, pack.executed = pack.executed == plan, plan
        _native.note_launch()

    def cudaEventElapsedTime(self, milliseconds: int, start: int, end: int) -> int:
        """All plans take the same time, so the benchmark keeps the first, as the heuristics do."""
        __tracebackhide__ = True
        ctypes.c_float.from_address(milliseconds).value = 0
        timing_a_plan, self._thread.timing_a_plan = self._thread.timing_a_plan, False
        # DDP times its first iterations, only for a log of its own.
        return (
            0
            if timing_a_plan or "N4c10d" in _native.native_callers()
            else self._card.read_time(start, end)
        )

    def _listed(self, address: int, count: int) -> list[Descriptor]:
        handles = (ctypes.c_uint64 * count).from_address(address)
        return [self._descriptors[handle] for handle in handles]

    def _answer(self, descriptor: Descriptor, name: int, target: int) -> int:
        """Gives the number of values, and writes them unless `target` is null."""
        if name in _EMPTY_LISTS:
            return 0
        if name == _NUMERICAL_NOTES:
            # PyTorch drops an engine with this note when TF32 is switched off.
            noted = _engine(descriptor).tensor_cores
            if noted and target:
                set_int(target, _TENSOR_CORE_NOTE)
            return int(noted)
        if target:
            self._write(descriptor, name, target)
        return 1

    def _write(self, descriptor: Descriptor, name: int, target: int) -> None:
        if name == _HEURISTIC_RESULTS:
            fallback = descriptor.numbers[_HEURISTIC_MODE] == [_FALLBACK_MODE]
            engine = choose_engine(descriptor.link(_HEURISTIC_GRAPH), self._card.model, fallback)
            self._listed(target, 1)[0].engine = engine
        elif name in (_ENGINE, _CONFIGURATION):
            self._listed(target, 1)[0].engine = _engine(descriptor)
        elif name in _WORKSPACE_SIZES:
            engine = _engine(descriptor)
            set_word(target, sizes.for_plan(engine.workspace, engine.frontend))
        elif name in (_ENGINE_INDEX, _ENGINE_COUNT):
            set_word(target, int(name == _ENGINE_COUNT))
        elif name == _SHARED_MEMORY:
            set_int(target, 0)
        else:
            raise not_simulated(f"attribute {name} of cudnnBackendGetAttribute")


def _engine(descriptor: Descriptor) -> Engine:
    if descriptor.engine is None:
        raise not_simulated("a cuDNN engine that its heuristics did not choose")
    return descriptor.engine


def install(calls: Calls, card: SimulatedCard) -> None:
    """Adds the rules for the backend."""
    calls.succeed("cudnnBackendFinalize")
    calls.serve_methods(_Backend(card))
