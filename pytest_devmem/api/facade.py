"""The object behind the `devmem` fixture. It also works on its own, outside pytest."""

import contextlib
import functools
import numbers
from collections.abc import Callable, Iterable, Iterator
from typing import Any, final

from pytest_devmem import _native
from pytest_devmem.api import fitting, growth
from pytest_devmem.api.check import Policy
from pytest_devmem.api.handles import ProfileHandle, WindowHandle
from pytest_devmem.backends import ensure_tracking
from pytest_devmem.measure import room, runtime, scope
from pytest_devmem.measure.registry import registry
from pytest_devmem.measure.sites import here
from pytest_devmem.model.budgets import Budget, Verdict, make_budget
from pytest_devmem.model.devices import EACH_GPU, NAMES, parse_device
from pytest_devmem.model.sizes import parse_count
from pytest_devmem.processes import follow_children
from pytest_devmem.profiler.regions import region


def _number(device: object) -> int:
    ensure_tracking()
    return NAMES.index(registry.find_device(device))


def get_memory_info(device: object) -> dict[str, int]:
    """`current`, `peak`, `num_allocs` and `largest_alloc_size` of one device.

    They cover all tracked blocks, fixtures included, since tracking began or the last reset.
    Raises ValueError if there is no such device, or several that match.
    """
    return _native.memory_info(_number(device))._asdict()


def reset_memory_stats(device: object) -> None:
    """Sets `peak` to `current`, and `num_allocs` and `largest_alloc_size` to 0.

    It changes only what `get_memory_info` gives, and never a window or a budget.
    """
    _native.reset_stats(_number(device))


@final
class Devmem:
    """Windows, budgets, profiles and memory statistics. The `devmem` fixture is one of these.

    `Devmem()` also works in a script, where each outermost block is judged on its own.

    The budgets are context managers that give the block's `Measurement`. Their `limit` and
    `at_least` are sizes, such as 1024 or "512 MiB". `device` is by default each GPU that was
    used, or else the host. `label` names the block in reports. On leaving the block, a breach
    raises `BudgetExceeded`, and memory that could not be seen raises `Unmeasured`. If a dry run
    cannot tell, a test is skipped at its end, and a script gets `Undecided`.
    """

    def __init__(self, _policy: Policy | None = None) -> None:
        ensure_tracking()
        follow_children()
        self._policy = _policy or Policy()

    get_memory_info = staticmethod(get_memory_info)
    reset_memory_stats = staticmethod(reset_memory_stats)

    @property
    def dry_run(self) -> bool:
        """True if the card is simulated, whether or not its values are computed."""
        return runtime.current().simulated

    @property
    def emulated(self) -> bool:
        """True if the card is simulated, and the running test's kernels compute their values."""
        return self.dry_run and scope.current().computes

    def measure(self, label: str | None = None, *, device: object = None) -> WindowHandle:
        """A window with no budget. After its `with` block it has a `Measurement`'s figures."""
        return WindowHandle(self._policy, label, None if device is None else parse_device(device))

    def max_peak(
        self,
        limit: object,
        device: object = None,
        *,
        at_least: object = None,
        op: str | None = None,
        label: str | None = None,
    ) -> WindowHandle:
        """Bounds the block's peak or, with `op`, the most that one call of that op holds."""
        __tracebackhide__ = True
        return self._block(make_budget("max_peak", limit, device, at_least, op), label)

    def max_leak(
        self, limit: object, device: object = None, *, label: str | None = None
    ) -> WindowHandle:
        """Bounds what the block allocates that is still live after it and a collection."""
        __tracebackhide__ = True
        return self._block(make_budget("max_leak", limit, device), label)

    def max_allocations(
        self,
        limit: object,
        device: object = None,
        *,
        at_least: object = None,
        label: str | None = None,
    ) -> WindowHandle:
        """Bounds the number of allocations in the block."""
        __tracebackhide__ = True
        return self._block(make_budget("max_allocations", limit, device, at_least), label)

    def max_transfer(
        self,
        limit: object,
        device: object = None,
        *,
        at_least: object = None,
        label: str | None = None,
    ) -> WindowHandle:
        """Bounds the bytes copied between host and GPU, in both directions together."""
        __tracebackhide__ = True
        return self._block(make_budget("max_transfer", limit, device, at_least), label)

    def max_reserved(
        self,
        limit: object,
        device: object = None,
        *,
        at_least: object = None,
        label: str | None = None,
    ) -> WindowHandle:
        """Bounds what the pools take from the card for the block. They are emptied first."""
        __tracebackhide__ = True
        return self._block(make_budget("max_reserved", limit, device, at_least), label)

    def fits(self, within: object, *, label: str | None = None) -> WindowHandle:
        """Runs the block in a card's memory, or in a size, beside all that is live already."""
        __tracebackhide__ = True
        return WindowHandle(self._policy, label, None, make_budget("fits", within))

    def _block(self, budget: Budget, label: str | None) -> WindowHandle:
        return WindowHandle(self._policy, label, budget.device, budget)

    def _device(self, device: object) -> str | None:
        __tracebackhide__ = True
        name = self._policy.device if device is None else parse_device(device)
        self._policy.require(name)
        return name

    def _check(self, run: Callable[[str | None], list[Verdict]], device: object) -> None:
        """Runs a growth check, whose windows all count as one block."""
        __tracebackhide__ = True
        with scope.joined() as current:
            verdicts = run(self._device(device))
            current.windows.append(verdicts[0].measurement)
            self._policy.settle(current, verdicts, here())

    def assert_no_growth(
        self, fn: Callable[[], object], repeats: int = 5, *, device: object = None
    ) -> None:
        """Calls `fn` once, then `repeats` times more, and fails if those keep more and more."""
        __tracebackhide__ = True
        if parse_count(repeats) < 1:
            raise ValueError("repeats must be at least 1")
        self._check(functools.partial(growth.no_growth, self._policy, fn, repeats), device)

    def assert_scaling(
        self,
        fn: Callable[[int], object],
        sizes: Iterable[int],
        at_most: str = "n",
        *,
        tolerance: float = 0.05,
        device: object = None,
    ) -> None:
        """Fails if the peak of `fn(n)` grows faster than the law `at_most`.

        `fn` is called with each of `sizes`, and the two largest are compared. Laws are "1", "n",
        "n log n", "n^2" and the like. `tolerance` is allowed on top of the exponent.
        """
        __tracebackhide__ = True
        run = functools.partial(growth.growth_law, self._policy, fn, sizes, at_most, tolerance)
        self._check(run, device)

    def largest_fit(
        self,
        fn: Callable[[int], object],
        within: object = None,
        low: int = 1,
        high: int | None = None,
        *,
        device: object = None,
    ) -> fitting.Fit:
        """The largest n for which `fn(n)` surely runs in a size or a card, by default the run's.

        Each trial is judged as by `fits`, or by its peak if it stays on the host. Memory must rise
        with n. Raises ValueError if even `low` does not fit, and `Undecided` if a dry run knows no
        bound. The result is an int. Its `likely`, and that of `Undecided`, goes by the estimates.
        """
        __tracebackhide__ = True
        top = None if high is None else parse_count(high)
        if within is None:
            self._policy.require(EACH_GPU)
        budget = room.of_the_run() if within is None else make_budget("fits", within)
        name = self._device(device)
        self._policy.require(name, [budget] if budget.card else [])
        trials = fitting.Trials(self._policy, fn, budget, name)
        return fitting.largest_fit(trials, parse_count(low), top)

    @contextlib.contextmanager
    def assume_values(self, *values: object) -> Iterator[None]:
        """In a dry run, answers the block's next scalar reads in turn. Otherwise does nothing."""
        for value in values:
            is_numpys_boolean = type(value).__name__ in ("bool", "bool_")
            if not (isinstance(value, numbers.Number) or is_numpys_boolean):
                raise TypeError(f"assume_values takes numbers, not {value!r}")
        # The list is changed in place, since a block's scope shares it with the one around it.
        answers = scope.current().assumed
        outer, answers[:] = answers[:], values
        try:
            yield
        finally:
            answers[:] = outer

    def profile(self, **options: Any) -> ProfileHandle:
        """A profiler session, with the options of `DeviceProfilerSession.create`."""
        return ProfileHandle(options)

    def region(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Makes this thread's ops the children of `name` in a profile."""
        return region(name, here())

    def unload_programs(self) -> None:
        """Empties the caches of compiled kernels and FFT plans."""
        for backend in registry.active:
            backend.unload_programs()
