"""The objects that `with devmem...` gives. Their figures exist once the block has ended."""

import operator
from types import TracebackType
from typing import TYPE_CHECKING, Any, Generic, SupportsIndex, TypeVar, final

from pytest_devmem.api.settling import Policy
from pytest_devmem.judge.budgets import judge_each
from pytest_devmem.measure import scope
from pytest_devmem.measure.explain.blame import blame
from pytest_devmem.measure.explain.cycles import no_collection
from pytest_devmem.measure.sites import here
from pytest_devmem.measure.window import Window
from pytest_devmem.model.budgets import Budget, Verdict
from pytest_devmem.model.measurement import Measurement, Usage

if TYPE_CHECKING:
    from pytest_devmem.profiler.profile import Profile
    from pytest_devmem.profiler.session import DeviceProfilerSession

Result = TypeVar("Result")


def start_profile(**options: Any) -> "DeviceProfilerSession":
    # The profiler and its analyses are a third of the package, and most runs never need them.
    from pytest_devmem.profiler.session import DeviceProfilerSession

    return DeviceProfilerSession.create(**options)


class _Handle(Generic[Result]):
    _result: Result | None = None

    @property
    def result(self) -> Result:
        if self._result is None:
            raise RuntimeError("the block has not ended yet: read its figures after the `with`")
        return self._result

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.result, name)


@final
class WindowHandle(_Handle[Measurement]):
    """A window, with or without a budget. Once it has ended, it acts as its `Measurement`."""

    def __init__(
        self, policy: Policy, label: str | None, device: str | None, budget: Budget | None = None
    ) -> None:
        self._policy, self._budget, self._where = policy, budget, here()
        self._label = str(self._where) if label is None else str(label)
        self._device = device or policy.device
        self._window: Window | None = None
        self._session: DeviceProfilerSession | None = None
        self._made_in = scope.current()
        if budget and policy.in_test:
            self._made_in.unentered[self] = self._where

    def __getitem__(self, device: object) -> Usage:
        return self.result[device]

    def __repr__(self) -> str:
        peak = f"peak={self._result.peak}" if self._result else "not ended"
        return f"<window {self._label}: {peak}>"

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """It is pickled and copied as its measurement, without the scope that it ran in."""
        return operator.getitem, ([self.result], 0)

    def __enter__(self) -> "WindowHandle":
        __tracebackhide__ = True
        if self._window:
            raise RuntimeError("this window is already open; make a new one to nest")
        self._made_in.unentered.pop(self, None)
        self._policy.require(self._device)
        self._result, budget = None, self._budget
        process = bool(budget and budget.may_bound_the_host)
        self._window = Window(self._label, stacks=True, process=process)
        if budget and not budget.opts_out:
            self._window.scope.open_budgets.append(self)
        if self._policy.advise and budget and budget.kind == "max_peak":
            self._session = start_profile(device_timing=False)
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        __tracebackhide__ = True
        if window := self._window:  # Otherwise its test has ended, and has abandoned it.
            verdicts = self._close(window, clean=error is None)
            self._policy.settle(window.scope, verdicts, self._where, raising=error is not None)

    @no_collection()
    def _close(self, window: Window, *, clean: bool) -> list[Verdict]:
        session, self._session, self._window, budget = self._session, None, None, self._budget
        if self in window.scope.open_budgets:
            window.scope.open_budgets.remove(self)
        profile = session.collect_data() if session else None
        is_leak = budget is not None and budget.kind == "max_leak"
        result = self._result = window.close(self._device, leaks=is_leak and clean)
        window.scope.windows.append(result)
        # An exception's traceback keeps everything alive, so leaks cannot be judged then.
        if budget is None or budget.opts_out or (is_leak and not clean):
            return []
        verdicts = blame(judge_each(budget, result), window)
        return [self._policy.with_advice(verdict, profile) for verdict in verdicts]

    def already_breached(self) -> bool:
        """True if the block is over its limit, though it has not ended. Only a leak can shrink."""
        if not self._window or not self._budget or self._budget.kind == "max_leak":
            return False
        so_far = self._window.snapshot(self._device)
        return any(verdict.over_limit for verdict in judge_each(self._budget, so_far))

    def abandon(self) -> list[Verdict]:
        """Ends a block that its test never left. Its budget cannot pass."""
        window, budget = self._window, self._budget
        if window is None or budget is None:
            return []
        never_left = f"the block at {self._where} was entered and never left"
        verdicts = [
            verdict._replace(advice=never_left)
            if verdict.over_limit
            else verdict._replace(outcome="undecided", unmeasured=never_left)
            for verdict in self._close(window, clean=False) or judge_each(budget, self.result)
        ]
        window.scope.verdicts += verdicts
        return verdicts


@final
class ProfileHandle(_Handle["Profile"]):
    """A profiler session. Once it has ended, it acts as its `Profile`."""

    _result: "Profile | None"

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options

    def __enter__(self) -> "ProfileHandle":
        self._result = None
        self._session = start_profile(**self._options)
        return self

    def __exit__(self, *exception: object) -> None:
        self._result = self._session.collect_data()
