"""Decides what becomes of an op that has launched: its values are computed, put off or unknown."""

import functools

import torch

from pytest_devmem.card.limits import SMALL_TENSOR
from pytest_devmem.card.memory import ByteRange
from pytest_devmem.card.values import LARGEST_PLACEHOLDER, Values
from pytest_devmem.compute.torch.cpu_calls import CpuCall, NoValue, scratch_work
from pytest_devmem.compute.torch.operands import Operand
from pytest_devmem.measure import scope

_FILLS = ("fill_", "zero_", "uniform_", "normal_")
_COUNTS = ("sum", "count_nonzero")


def do(call: CpuCall, values: Values) -> None:
    """Raises PyTorch's error for a failed assertion, such as on a bad index."""
    __tracebackhide__ = True
    if call.obstacle or not _is_allowed(call, values):
        return _leave_out(call, values, call.obstacle)
    if call.op.name in _FILLS and _put_off(call, values):
        return None
    try:
        missed = call.compute()
    except NoValue as error:
        return _leave_out(call, values, str(error))
    except RuntimeError:
        values.leave_out(_spans(call.writes), f"{call.op.name} failed an assertion")
        raise
    for each in () if values.all_known else call.writes:
        if each.is_dense:
            values.learn(each.span)
    for span in _spans(missed):
        values.forget(span, f"the CPU's {call.op.name} does not give this result")
    return values.note_written(_spans(call.writes))


def _spans(operands: list[Operand]) -> list[ByteRange]:
    return [each.span for each in operands if each.items]


def _is_allowed(call: CpuCall, values: Values) -> bool:
    operands, limits = call.reads + call.writes, values.limits
    if values.is_unrestricted():  # Nearly every op of a test suite is settled by this.
        backed, always = values.memory.for_torch, limits.always
        if all(each.size <= always and each.span.address in backed for each in operands):
            return True
    broadcast = (each for each in operands if each.size > each.span.size)
    return values.allows(_spans(call.reads), _spans(call.writes)) and all(
        limits.may_compute(each.span.address, each.size) for each in broadcast
    )


def _put_off(call: CpuCall, values: Values) -> bool:
    target = call.writes[0]
    if call.reads or not target.is_dense or target.size <= SMALL_TENSOR:
        return False
    call.detach()
    return values.put_off(target.span, functools.partial(_fill, call, values))


def _fill(call: CpuCall, values: Values) -> None:
    with scratch_work():
        call.compute()
    values.learn(call.writes[0].span)


def _leave_out(call: CpuCall, values: Values, why: str) -> None:
    """Tiny results get placeholders, which agree with each other as real values would.

    A test that trusts estimates reads those. A loop that keeps its count on the device then ends
    when it should, though the model's output is unknown.
    """
    __tracebackhide__ = True
    why = why or next(filter(None, map(values.why_unknown, _spans(call.reads))), "")
    backed = values.memory.arena if scope.current().computes else ()
    tiny = {
        each
        for each in call.writes
        if 0 < each.size <= LARGEST_PLACEHOLDER and each.span.address in backed
    }
    if tiny and not _compute_placeholders(call, values):
        kept = {
            each for each in tiny.intersection(call.reads) if values.holds_placeholders(each.span)
        }
        for each in tiny - kept:
            # With zeros, `isin` finds no token that ends a text. But a mask selects everything.
            each.on_cpu.fill_(call.reads[0].items // each.items if _counts_a_mask(call) else 0)
    values.leave_out(_spans([each for each in call.writes if each not in tiny]), why)
    for each in tiny:
        is_whole = each.is_dense or values.holds_placeholders(each.span)
        values.forget(each.span, why, placeholders=is_whole)


def _counts_a_mask(call: CpuCall) -> bool:
    return call.op.name in _COUNTS and call.reads[0].dtype is torch.bool


def _compute_placeholders(call: CpuCall, values: Values) -> bool:
    """False if they do not follow from those of the inputs, and have to be invented."""
    if call.obstacle or not call.op.takes_placeholders or _counts_a_mask(call):
        return False
    if any(each.size > LARGEST_PLACEHOLDER for each in call.reads + call.writes):
        return False
    reads, writes = _spans(call.reads), _spans(call.writes)
    if not (all(map(values.holds_placeholders, reads)) and all(map(values.usable, writes))):
        return False
    if call.op.name == "nonzero":  # No graph can hold this op, so its call is not needed again.
        call.args = [torch.ones(call.reads[0].shape, dtype=torch.bool, device="cpu")]
    try:
        if call.compute():
            return False
    except (NoValue, RuntimeError):
        return False
    for each in call.writes:
        if each.dtype.is_floating_point and each.dtype.itemsize > 1:
            each.on_cpu.nan_to_num_()  # A scaler would take these for an overflow.
    return True
