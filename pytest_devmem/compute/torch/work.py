"""One call of an op that has launched: its values are computed on the CPU, or marked unknown."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, final

import torch

from pytest_devmem import _native
from pytest_devmem.card.limits import SMALL_TENSOR
from pytest_devmem.card.values import LARGEST_PLACEHOLDER, Values
from pytest_devmem.compute.torch.operands import Operand, Sparse, is_plain, operand_of, operands_in
from pytest_devmem.compute.torch.ops import Op
from pytest_devmem.measure import scope

_KEY = torch._C.DispatchKey
_NO_KEYS = torch._C.DispatchKeySet(_KEY.Undefined)
_INCLUDED = _NO_KEYS.add(_KEY.BackendSelect)
_EXCLUDED = _NO_KEYS.add(_KEY.AutogradFunctionality).add(_KEY.ADInplaceOrView).add(_KEY.AutocastCPU)
_WIDER = {
    **dict.fromkeys((torch.float16, torch.bfloat16), torch.float32),
    torch.complex32: torch.complex64,
}
# What the CPU raises where a card's kernel would fail an assertion.
_ASSERTION = re.compile(r"out of (range|bounds)|should be between 0 and 1|[Ii]nvalid index")
_COUNTS = ("sum", "count_nonzero")
_FILLS = ("fill_", "zero_", "uniform_", "normal_")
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
class Work:
    """It holds no CUDA tensor, so a graph can do it again at each replay.

    `draw` gives the generator for the call's random numbers.
    """

    _blocked = ""  # why it cannot be computed, whatever its operands hold

    def __init__(
        self,
        op: Op,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        result: Any,
        draw: Callable[[], Any] | None,
    ) -> None:
        self._op, self._draw = op, draw
        self.reads: list[Operand] = []
        self.writes: list[Operand] = []
        self._updated: list[Operand] = []  # the writes that the CPU's kernel makes in place
        written = op.written(args)
        self._args = [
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
        if name in self._op.ignored:
            return None
        if name not in written and (sparse := Sparse.of(value)):
            self.reads += sparse.parts
            return sparse
        operands = self._operands(value)
        if name in written:
            self.writes += operands
            self._updated += () if name in self._op.outs else operands
        if name not in self._op.overwritten:
            self.reads += operands
        return operands[0]

    def _operands(self, tensor: Any) -> list[Operand]:
        if is_plain(tensor):
            return [operand_of(tensor)]
        self._blocked = f"{self._op.name} has a sparse result, or a nested or quantised tensor"
        return list(operands_in(tensor))

    def _target(self, result: Any) -> Any:
        """Where the CPU's result goes. None if the real kernel has left nothing to fill in."""
        if isinstance(result, list):
            return list(map(self._target, result))
        if not isinstance(result, torch.Tensor):
            return None
        if not result.is_cuda:
            return result
        operands = self._operands(result)
        if operands[0] in self.reads and len(operands) == 1:  # It is one of the inputs.
            return None
        self.writes += operands
        return operands[0]

    def detach(self) -> None:
        """Lets go of the caller's host tensors, which a graph takes by value."""
        self._args = _cloned(self._args)
        self._kwargs = {name: _cloned(value) for name, value in self._kwargs.items()}
        self._results = [(i, target) for i, target in self._results if not torch.is_tensor(target)]

    def run(self, values: Values) -> None:
        """Raises PyTorch's error for a failed assertion, such as on a bad index."""
        __tracebackhide__ = True
        why = self._blocked if self._op.on_cpu else f"{self._op.name} has no form for the CPU"
        if not why and self._is_allowed(values):
            if self._is_a_large_fill():
                self.detach()
                if values.put_off(self.writes[0].span, self._fill):
                    return
            try:
                missed = self._compute()
            except NoValue as error:
                why = str(error)
            except RuntimeError:
                values.leave_out(self._spans(self.writes), f"{self._op.name} failed an assertion")
                raise
            else:
                self._record(values, missed)
                return
        self._leave_out(values, why)

    def _is_a_large_fill(self) -> bool:
        if self.reads or len(self.writes) != 1 or self._op.name not in _FILLS:
            return False
        return self.writes[0].is_dense and self.writes[0].size > SMALL_TENSOR

    def _fill(self) -> None:
        with scratch_work():
            self._compute()

    def _is_allowed(self, values: Values) -> bool:
        operands, limits = self.reads + self.writes, values.limits
        if values.is_unrestricted():  # Nearly every op of a test suite is settled by this.
            backed, always = values.memory.for_torch, limits.always
            if all(each.size <= always and each.span.address in backed for each in operands):
                return True
        broadcast = (each for each in operands if each.size > each.span.size)
        return values.allows(self._spans(self.reads), self._spans(self.writes)) and all(
            limits.may_compute(each.span.address, each.size) for each in broadcast
        )

    @staticmethod
    def _spans(operands: list[Operand]) -> list[Any]:
        return [each.span for each in operands if each.items]

    def _record(self, values: Values, missed: list[Operand]) -> None:
        if not values.all_known:
            for each in self.writes:
                if each.is_dense:
                    values.learn(each.span)
        for span in self._spans(missed):
            values.forget(span, f"the CPU's {self._op.name} does not give this result")
        values.note_written(self._spans(self.writes))

    def _compute(self) -> list[Operand]:
        """Gives the results that the CPU's kernel had no values for."""
        __tracebackhide__ = True
        try:
            try:
                return self._call(wide=self._op.widens)
            except RuntimeError as error:
                refused = re.search("not implemented|not support|[Uu]nsupported", str(error))
                if self._op.widens or not refused:
                    raise
            return self._call(wide=True)
        except Exception as error:
            message = str(error).partition("\n")[0]
        if self._op.name == "_assert_async" or _ASSERTION.search(message):
            kind = getattr(torch, "AcceleratorError", RuntimeError)
            raise kind(f"CUDA error: device-side assert triggered in {self._op.name}: {message}")
        raise NoValue(f"{self._op.name} failed on the CPU: {message}")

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
        if isinstance(value, Sparse):
            return value.with_parts(*self._argument(value.parts, wide, late))
        if isinstance(value, list):
            return [self._argument(each, wide, late, is_out) for each in value]
        return _WIDER.get(value, value) if wide and isinstance(value, torch.dtype) else value

    def _call(self, *, wide: bool) -> list[Operand]:
        op, late = self._op, _Late()
        args = [self._argument(value, wide, late) for value in self._args]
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

    def _leave_out(self, values: Values, why: str) -> None:
        """Tiny results get placeholders, which agree with each other as real values would.

        A test that trusts estimates reads those. A loop that keeps its count on the device then
        ends when it should, though the model's output is unknown.
        """
        __tracebackhide__ = True
        reads, writes = self._spans(self.reads), self._spans(self.writes)
        why = why or next(filter(None, map(values.why_unknown, reads)), "")
        tiny = [each for each in self.writes if 0 < each.size <= LARGEST_PLACEHOLDER]
        tiny = [each for each in tiny if each.span.address in values.memory.arena]
        if not (tiny and scope.current().computes):
            values.leave_out(writes, why)
            return
        kept = [
            each for each in tiny if each in self.reads and values.holds_placeholders(each.span)
        ]
        operands = self.reads + self.writes
        follows = all(each.size <= LARGEST_PLACEHOLDER for each in operands) and (
            all(map(values.holds_placeholders, reads)) and all(map(values.usable, writes))
        )
        if not (follows and self._compute_placeholders()):
            self._invent([each for each in tiny if each not in kept])
        values.leave_out([span for span in writes if span not in {e.span for e in tiny}], why)
        for each in tiny:
            whole = each.is_dense or values.holds_placeholders(each.span)
            values.forget(each.span, why, placeholders=whole)

    def _counts_a_mask(self) -> bool:
        return self._op.name in _COUNTS and self.reads[0].dtype is torch.bool

    def _compute_placeholders(self) -> bool:
        """False if they have to be invented."""
        if self._blocked or not self._op.takes_placeholders or self._counts_a_mask():
            return False
        with self._selecting_everything():
            try:
                if self._compute():
                    return False
            except (NoValue, RuntimeError):
                return False
        for each in self.writes:
            if each.dtype.is_floating_point and each.dtype.itemsize > 1:
                each.on_cpu.nan_to_num_()  # A scaler would take these for an overflow.
        return True

    @contextmanager
    def _selecting_everything(self) -> Iterator[None]:
        args = self._args
        if self._op.name == "nonzero":
            self._args = [torch.ones(self.reads[0].shape, dtype=torch.bool, device="cpu")]
        try:
            yield
        finally:
            self._args = args

    def _invent(self, operands: list[Operand]) -> None:
        """Zeros, so that `isin` finds no token that ends a text. But a mask selects everything."""
        for each in operands:
            each.on_cpu.fill_(self.reads[0].items // each.items if self._counts_a_mask() else 0)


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
    elif callable(tensor):
        tensor(target.on_cpu)
    elif not isinstance(target, Operand):
        if tensor is not None and tensor.shape == target.shape:
            target.copy_(tensor)
    elif tensor is not None and tensor.shape == target.shape:
        target.on_cpu.copy_(tensor)
    else:
        missed.append(target)
