"""Runs each op's real kernel, and then gives its results their values.

An op that launches nothing itself gets its values from the ops that it calls. Once it has launched,
those only pass through, and the CPU computes the op as a whole when it ends.
"""

import ctypes
import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, final

import torch

from pytest_devmem import _native
from pytest_devmem.backends.torch.private import never_compiled
from pytest_devmem.card import doubts
from pytest_devmem.card.memory import ByteRange
from pytest_devmem.card.simulated import SimulatedCard
from pytest_devmem.card.torch.reads import TensorReader
from pytest_devmem.compute.torch import counts, reductions, work
from pytest_devmem.compute.torch.cpu_calls import CpuCall, cpu_kernels, scratch_work
from pytest_devmem.compute.torch.operands import operands_in
from pytest_devmem.compute.torch.ops import Op
from pytest_devmem.compute.torch.overrides import Overrides
from pytest_devmem.errors import Unsupported

# These are computed even if they have launched nothing themselves.
_AS_A_WHOLE = ("isin", "_cudnn_init_dropout_state")
_NUMBERS = (int, float, bool, complex)
_op = functools.cache(Op)


@final
class _Call:
    """An op that is under way.

    Attributes:
        first_serial: The blocks from this one on were allocated inside it.
        undo: An op inside it may change its inputs before it launches. These steps bring them back.
    """

    def __init__(self, op: Op, args: Sequence[Any]) -> None:
        self.op, self.args, self.first_serial = op, args, _native.next_serial()
        self.undo: list[Callable[[], object]] = []


class _Thread(threading.local):
    def __init__(self) -> None:
        self.calls: list[_Call] = []


@final
class Kernels:
    """Gives values to PyTorch's ops from now on."""

    def __init__(self, card: SimulatedCard) -> None:
        self._card, self._values, self._thread = card, card.values, _Thread()
        self._reader = TensorReader(card.values, self._answer_for_op)
        for function in (Kernels._call, Kernels._launched_outside_ops, Kernels.triton):
            never_compiled(function)
        if not _native.follow_launches(self._launched_outside_ops):
            raise Unsupported("the emulator cannot pass numbers on to this PyTorch's kernels")
        Overrides(self._call)
        torch._C._cuda_sleep = functools.partial(_writes_nothing, torch._C._cuda_sleep)

    reduce = staticmethod(reductions.reduce)

    def _call(
        self, name: str, kernel: Callable[..., Any], keys: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        __tracebackhide__ = True
        op, call, result = _op(name), None, None
        try:
            with torch._C.DisableTorchFunction():
                numbers = [i for i in op.tensors if i < len(args) and type(args[i]) in _NUMBERS]
                if numbers:
                    args = _with_tensors(args, numbers)
                if not _native.enter_op():
                    return kernel(keys, *args, **kwargs)
                calls, call = self._thread.calls, _Call(op, args)
                calls.append(call)
                try:
                    state = _random_state(args, kwargs) if op.is_random else None
                    result = kernel(keys, *args, **kwargs)
                finally:
                    calls.pop()
                    launched = _native.leave_op()
                if launched or op.name in _AS_A_WHOLE:
                    self._finish(call, kwargs, result, state)
                return result
        except RuntimeError as error:
            if "INTERNAL ASSERT" in str(error) and "/python/" in str(error):
                raise doubts.not_simulated(f"passing these arguments to {op.name}") from None
            raise
        finally:
            del args, kwargs, call, result  # A traceback would keep the tensors alive.

    def _finish(self, call: _Call, kwargs: dict[str, Any], result: Any, state: Any) -> None:
        __tracebackhide__ = True
        if call.op.on_cpu is None and self._thread.calls:
            _native.note_launch()  # The CPU may have a kernel for the op that called this one.
            return
        try:
            with _native.Untracked(), cpu_kernels():
                for step in reversed(call.undo):
                    step()
                graph = self._graph()
                place = len(graph) if graph is not None else 0
                draw = state and functools.partial(_generator, state, place)
                on_cpu = CpuCall(call.op, call.args, kwargs, result, draw)
                if self._thread.calls:
                    self._before_writing(each.span for each in on_cpu.writes)
                if graph is None:
                    work.do(on_cpu, self._values)
                else:
                    on_cpu.detach()
                    graph.append(functools.partial(self._replay, on_cpu))
        finally:
            del call, kwargs, result

    def _replay(self, call: CpuCall) -> None:
        __tracebackhide__ = True
        with scratch_work():
            work.do(call, self._values)

    def _graph(self) -> list[Callable[[], object]] | None:
        return self._card.captured(_current_stream())

    def _before_writing(self, spans: Iterable[ByteRange]) -> None:
        """Tells the ops that are under way how to undo a write by one inside them."""
        calls, values = self._thread.calls, self._values
        if (graph := self._graph()) is not None:
            for call in calls:
                call.undo.append(functools.partial(graph.__delitem__, slice(len(graph), None)))
            return
        calls = [call for call in calls if call.op.may_change_inputs]
        for span in spans if calls else ():
            block = _native.gpu_block_at(span.address)
            older = [call for call in calls if not block or block.serial < call.first_serial]
            if older and span.size and values.memory.on_device(span.address):
                data = ctypes.string_at(*span) if values.allows([span], ()) else None
                for call in older:
                    call.undo.append(functools.partial(self._restore, span, data))

    def _restore(self, span: ByteRange, data: bytes | None) -> None:
        if data is None:
            self._values.forget(span, self._values.why_unknown(span))
        else:
            ctypes.memmove(span.address, data, span.size)
            self._values.learn(span)

    def copy(self, target: int, source: int, size: int, stream: int) -> int:
        """Stands in for `cudaMemcpy`. What an op copies after it has launched is not yet there."""
        __tracebackhide__ = True
        if not _native.op_has_launched():
            if self._thread.calls:
                self._before_writing([ByteRange(target, size)])
            return self._card.copies.copy(target, source, size, stream, self._reader)
        if self._values.memory.on_device(target):
            return self._card.streams.admit(stream)
        return self._card.copies.copy_unknown(target, source, size, stream, self._reader)

    def _answer_for_op(self, read: ByteRange) -> bytes | None:
        __tracebackhide__ = True
        if not _native.op_has_launched():
            return None
        call = self._thread.calls[-1]
        return counts.answer(call.op, call.args, read, self._values)

    def triton(self, arguments: Sequence[Any]) -> None:
        """A Triton kernel may write to any of its arguments, and wherever one of them points."""
        if self._thread.calls:
            _native.note_launch()
            return
        values, why = self._values, "Triton's kernels are not computed"
        with scratch_work():
            # A tensor descriptor has its tensor as `base`.
            operands = list(operands_in([getattr(each, "base", each) for each in arguments]))
        pointers = [each for each in arguments if type(each) is int and values.block(each).size]
        tables = [each.span for each in operands if each.dtype in (torch.int64, torch.uint64)]

        def spoil() -> None:
            if any(map(self._starts_with_a_pointer, tables)):
                values.forget_everything(why)
            addresses = (*pointers, *(each.span.address for each in operands if each.items))
            values.leave_out(list(map(values.block, addresses)), why)

        self._card.queue(_current_stream(), spoil)

    def _starts_with_a_pointer(self, table: ByteRange) -> bool:
        first = ByteRange(table.address, 8)
        if not (table.size and self._values.readable(first)):
            return False
        return (
            self._values.memory.find(ctypes.c_uint64.from_address(first.address).value) is not None
        )

    def _launched_outside_ops(self) -> None:
        why = "a kernel that is no op of PyTorch's, such as an extension's, may have changed them"
        self._card.queue(_current_stream(), lambda: self._values.forget_everything(why))


def _current_stream() -> int:
    return int(torch._C._cuda_getCurrentRawStream(_native.simulated_device()))


def _writes_nothing(function: Callable[..., object], *args: object) -> None:
    _native.enter_op()
    try:
        function(*args)
    finally:
        _native.leave_op()


def _with_tensors(args: tuple[Any, ...], numbers: list[int]) -> tuple[Any, ...]:
    """Puts back the tensors that PyTorch has turned into numbers on their way to Python."""
    restored = list(args)
    for age, position in enumerate(reversed(numbers)):
        restored[position] = _native.unwrapped_tensor(age)
    return tuple(restored)


def _random_state(args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[[], object]:
    """Gives the state of the CUDA generator from before the real kernel moves it on.

    In a graph, it gives the state at the replay.
    """
    given = [*args, *kwargs.values()]
    generator = next((each for each in given if isinstance(each, torch._C.Generator)), None)
    if generator is None:
        devices = (each.get_device() for each in given if getattr(each, "is_cuda", False))
        generator = torch.cuda.default_generators[next(devices, _native.simulated_device())]

    def read() -> object:
        return generator.initial_seed(), generator.get_offset()

    if generator.device.type != "cuda" or torch._C._cuda_isCurrentStreamCapturing():
        return read
    state = read()
    return lambda: state


def _generator(state: Callable[[], object], place_in_graph: int) -> Any:
    """A generator of its own for one op, so that seeds repeat and the host's is left alone."""
    doubts.note_random_draw()
    return torch.Generator().manual_seed(hash((state(), place_in_graph)))
