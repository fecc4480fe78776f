"""From an attempt to its `TestResult`."""

from typing import TYPE_CHECKING

from msgspec.structs import replace

from pytest_devmem.backends.torch import builds
from pytest_devmem.errors import FileRefused
from pytest_devmem.measure.registry import registry
from pytest_devmem.measure.sites import short_path
from pytest_devmem.model.measurement import Measurement
from pytest_devmem.model.results import NO_MEMORY, AdviceResult, Stop, TestResult
from pytest_devmem.model.summaries import (
    budget_results,
    device_results,
    result_of_call,
    window_results,
)
from pytest_devmem.model.text import printable
from pytest_devmem.plugin import diagnostics, stops
from pytest_devmem.plugin.attempt import Attempt
from pytest_devmem.plugin.options import Options

if TYPE_CHECKING:
    from pytest_devmem.profiler.profile import Profile


def call_result(
    attempt: Attempt,
    measurement: Measurement,
    own: BaseException | None,
    free_before: dict[str, int],
    options: Options,
) -> TestResult:
    """`own` is what the test raised, and `free_before` the GPUs' free memory as it began."""
    result = result_of_call(
        attempt.item.nodeid, measurement, attempt.verdicts, attempt.scope.windows
    )
    if attempt.diagnosis:
        result = replace(result, diagnosis=attempt.diagnosis)
    if own is not None or attempt.first_doubt:
        read = _first_read(attempt, result)
        if read and not attempt.scope.trusted:
            result = replace(result, until=read)
        else:
            until = None if own is None else stops.at_exception(own, attempt.code.place())
            result = replace(result, until=until, trusted_read=read)
    if free_before:
        free = diagnostics.driver_and_pools()
        fallen = {d: max(0, size - free[d]) for d, size in free_before.items() if d in free}
        result = replace(result, outside=fallen)
    return _with_profile(result, attempt.profile, options) if attempt.profile else result


def _first_read(attempt: Attempt, result: TestResult) -> Stop | None:
    """It carries figures of its own only where the result's rose after it."""
    stop, before = attempt.first_doubt, attempt.before_doubt
    if stop is None:
        return None
    totals = {usage.device: usage.total for usage in before.usages} if before else {}
    if all(usage.total == totals.get(device, 0) for device, usage in result.devices.items()):
        return stop
    return replace(stop, devices=device_results(before) if before else {"CPU:0": NO_MEMORY})


def _with_profile(result: TestResult, profile: "Profile", options: Options) -> TestResult:
    if options.advise and options.keeps_curves:
        used = [device for device in result.shown_devices if result.devices[device].peak]
        advice = tuple(
            AdviceResult(
                kind=item.kind,
                file=short_path(item.file),
                line=item.line,
                peak_after=item.peak_after,
                text=str(item),
                device=device,
            )
            for device in used
            for item in profile.advice_for(device)
        )
        why_none = {device: why for device in used if (why := profile.why_no_advice(device))}
        result = replace(result, advice=advice, no_advice=why_none)
    if options.profile:
        from pytest_devmem.profiler.files import save_profile

        try:
            save_profile(profile, options.profile, result.nodeid)
        except FileRefused as error:
            result = replace(result, notes=(str(error),))
    return result


def final_result(attempt: Attempt) -> TestResult:
    """Adds the blocks, which can end as late as the teardown."""
    scope, result = attempt.scope, attempt.result
    if result is None:
        stop = None if scope.trusted else attempt.first_doubt
        doubt = printable(str(scope.doubt)) if stop else None
        budgets = budget_results(attempt.verdicts, scope.windows)
        result = TestResult(attempt.item.nodeid, "passed", budgets, {}, (), doubt=doubt, until=stop)
    if builds.fakes_used:
        result = replace(result, notes=(*result.notes, builds.advice()))
    if not (result.budgets or scope.verdicts or scope.windows or attempt.debug):
        return result
    budgets = (*result.budgets, *budget_results(scope.verdicts, scope.windows, of_blocks=True))
    notes = [
        f"{name} is loaded, and the memory that it allocates is not counted in any budget"
        for name in (registry.untracked_libraries() if budgets else ())
    ]
    if attempt.debug and not scope.computes:
        notes.append("the debug allocators cannot check anything in a dry run")
    elif attempt.debug and scope.computed.left_out:
        notes.append("the debug allocators did not check kernels past --devmem-emulate-limit")
    windows = window_results(scope.windows, [*attempt.verdicts, *scope.verdicts])
    return replace(result, budgets=budgets, windows=windows, notes=(*result.notes, *notes))
