"""Repeats a call of an op on the CPU, on the memory of its CUDA tensors."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, final

import torch

from pytest_devmem import _native
from pytest_devmem.compute.torch.operands import (
    Compound,
    Operand,
    compound_of,
    dense_parts,
    is_plain,
    operand_of,
)
from pytest_devmem.compute.torch.ops import Op

_KEY = torch._C.DispatchKey
_NO_KEYS = torch._C.DispatchKeySet(_KEY.Undefined)
_INCLUDED = _NO_KEYS.add(_KEY.BackendSelect)
_AUTOGRAD = _NO_KEYS.add(_KEY.AutogradFunctionality).add(_KEY.AutogradOther)
_EXCLUDED = _AUTOGRAD.add(_KEY.AutogradNestedTensor).add(_KEY.ADInplaceOrView).add(_KEY.AutocastCPU)
_WIDER = {
    **dict.fromkeys((torch.float16, torch.bfloat16), torch.float32),
    torch.complex32: torch.complex64,
}
# What the CPU raises where a card's kernel would fail an assertion.
_ASSERTION = re.compile(r"out of (range|bounds)|should be between 0 and 1|[Ii]nvalid index")
_Late = list[tuple[Operand, Any]]


def cpu_kernels() -> Any:
    """A `with` block in which an op goes straight to the CPU's kernel, whatever modes are on."""
    return torch._C._ForceDispatchKeyGuard(_INCLUDED, _EXCLUDED)


@contextmanager
def scratch_work() -> Iterator[None]:
    """As `cpu_kernels`, for code that runs outside any op. Nothing in it is charged to a test."""
    with _native.Untracked(), torch._C.DisableTorchFunction(), cpu_kernels():
        yield


class NoValue(Exception):
    """The CPU cannot compute this call. The message says why."""


@final
class CpuCall:
    """It holds no CUDA tensor, so a graph can repeat it at each replay.

    Attributes:
        args: The op's positional arguments, with operands in place of its CUDA tensors.
        obstacle: Why it cannot be computed, whatever its operands hold. Mostly it is "".
    """

    def __init__(
        self,
        op: Op,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        result: Any,
        draw: Callable[[], Any] | None,
    ) -> None:
        """`result` is the real kernel's, and `draw` gives the generator for its random numbers."""
        self.op, self._draw = op, draw
        self.obstacle = "" if op.on_cpu else f"{op.name} has no form for the CPU"
        self.reads: list[Operand] = []
        self.writes: list[Operand] = []
        self._updated: list[Operand] = []  # the writes that the CPU's kernel makes in place
        written = op.written(args)
        self.args = [
            self._take(n, value, written) for n, value in zip(op.names, args, strict=False)
        ]
        self._kwargs = {name: self._take(name, value, written) for name, value in kwargs.items()}
        results = (result,) if op.result_count == 1 else result
        self._results = [(i, self._target(results[i])) for i in op.fresh]

    def _take(self, name: str, value: Any, written: set[str]) -> Any:
        """Gives an argument with operands in place of its CUDA tensors, and notes their use."""
        if isinstance(value, list):
            return [self._take(name, each, written) for each in value]
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not isinstance(value, torch.Tensor):
            return value
        if not value.is_cuda:
            return value.clone() if name in written else value  # The real kernel has changed it.
        if name in self.op.ignored:
            return None
        taken = operand_of(value) if is_plain(value) else compound_of(value)
        operands = taken.parts if isinstance(taken, Compound) else [taken]
        if name in written:
            self._writes_to(value, operands)
            self._updated += () if name in self.op.outs else operands
        if name not in self.op.overwritten:
            self.reads += operands
        return taken

    def _target(self, result: Any) -> Any:
        """Where the CPU's result goes. None if the real kernel has left nothing to fill in."""
        if isinstance(result, list):
            return list(map(self._target, result))
        if not isinstance(result, torch.Tensor):
            return None
        if not result.is_cuda:
            return result
        if not is_plain(result):
            self._writes_to(result, (compound := compound_of(result)).parts)
            return compound
        if (operand := operand_of(result)) in self.reads:  # It is one of the inputs.
            return None
        self.writes.append(operand)
        return operand

    def _writes_to(self, tensor: Any, operands: list[Operand]) -> None:
        self.writes += operands
        # The entries of any other sparse result may come in another order on the CPU.
        if not (is_plain(tensor) or tensor.is_nested or self.op.name == "_coalesce"):
            self.obstacle = f"{self.op.name} has a sparse or quantised result"

    def detach(self) -> None:
        """Lets go of the caller's host tensors, which a graph takes by value."""
        self.args = _cloned(self.args)
        self._kwargs = {name: _cloned(value) for name, value in self._kwargs.items()}
        self._results = [(i, target) for i, target in self._results if not torch.is_tensor(target)]

    def compute(self) -> list[Operand]:
        """Gives the results that the CPU's kernel had no values for.

        Raises NoValue, or PyTorch's error where a card would fail an assertion.
        """
        __tracebackhide__ = True
        is_profiled = torch._C._autograd._profiler_enabled()
        if is_profiled:  # PyTorch's profiler has seen the op already.
            torch._C._autograd._enable_record_function(False)
        try:
            try:
                return self._call(wide=self.op.widens)
            except RuntimeError as error:
                refused = re.search("not implemented|not support|[Uu]nsupported", str(error))
                if self.op.widens or not refused:
                    raise
            return self._call(wide=True)
        except Exception as error:
            message = str(error).partition("\n")[0]
        finally:
            if is_profiled:
                torch._C._autograd._enable_record_function(True)
        if self.op.name == "_assert_async" or _ASSERTION.search(message):
            kind = getattr(torch, "AcceleratorError", RuntimeError)
            raise kind(f"CUDA error: device-side assert triggered in {self.op.name}: {message}")
        raise NoValue(f"{self.op.name} failed on the CPU: {message}")

    def _argument(self, value: Any, wide: bool, late: _Late, is_out: bool = False) -> Any:
        """What the CPU's kernel is given. `late` gets each copy that must be stored afterwards."""
        if isinstance(value, Operand):
            dtype = _WIDER.get(value.dtype, value.dtype) if wide else value.dtype
            if is_out:  # The CPU's kernel may give it other strides.
                tensor = torch.empty(value.shape, dtype=dtype, device="cpu")
            elif dtype is value.dtype:
                return value.on_cpu
            else:
                tensor = value.on_cpu.to(dtype)
            if is_out or value in self._updated:
                late.append((value, tensor))
            return tensor
        if isinstance(value, Compound):
            return value.join(*self._argument(value.parts, wide, late))
        if isinstance(value, list):
            return [self._argument(each, wide, late, is_out) for each in value]
        return _WIDER.get(value, value) if wide and isinstance(value, torch.dtype) else value

    def _call(self, *, wide: bool) -> list[Operand]:
        op, late = self.op, _Late()
        args = [self._argument(value, wide, late) for value in self.args]
        kwargs = {
            name: self._argument(value, wide, late, name in op.outs)
            for name, value in self._kwargs.items()
        }
        if self._draw and op.has_stand_in:
            kwargs["draw"] = self._draw
        elif self._draw and op.names.index("generator") < len(args):
            args[op.names.index("generator")] = self._draw()
        elif self._draw:
            kwargs["generator"] = self._draw()
        assert op.on_cpu
        result = op.on_cpu(*args, **kwargs)
        results = (result,) if op.result_count == 1 else result
        missed: list[Operand] = []
        for target, tensor in (*late, *((target, results[i]) for i, target in self._results)):
            _store(target, tensor, missed)
        return missed


def _cloned(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_cloned, value))
    return value.clone() if isinstance(value, torch.Tensor) else value


def _store(target: Any, tensor: Any, missed: list[Operand]) -> None:
    """`StandIn` says what else than a tensor a result may be."""
    if isinstance(target, list):
        for each, its_tensor in zip(target, tensor or [None] * len(target), strict=True):
            _store(each, its_tensor, missed)
    elif target is None or tensor is ...:
        return
    elif isinstance(target, Compound) and tensor is None:
        missed += target.parts
    elif isinstance(target, Compound) and tensor.is_nested:
        rows = target.join(target.parts[0].on_cpu).unbind()
        _store(list(rows), tensor.unbind(), missed)
    elif isinstance(target, Compound):
        _store(target.parts, dense_parts(tensor), missed)
    elif callable(tensor):
        tensor(target.on_cpu)
    elif not isinstance(target, Operand):
        if tensor is not None and target.numel():
            target.copy_(tensor)
    elif tensor is not None and tensor.shape == target.shape:
        target.on_cpu.copy_(tensor)
    else:
        missed.append(target)
