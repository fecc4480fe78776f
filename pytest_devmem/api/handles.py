"""The objects that `with devmem...` gives. Their figures exist once the block has ended."""

import atexit
import operator
import weakref
from types import TracebackType
from typing import TYPE_CHECKING, Any, Generic, SupportsIndex, TypeVar, final

from pytest_devmem import _native
from pytest_devmem.api.check import Check, Policy, start_profile
from pytest_devmem.errors import never_entered
from pytest_devmem.judge.budgets import judge_each
from pytest_devmem.measure import scope
from pytest_devmem.measure.explain.leaks import release_frames
from pytest_devmem.measure.sites import here
from pytest_devmem.model.budgets import Budget, Verdict
from pytest_devmem.model.locations import Location
from pytest_devmem.model.measurement import Measurement, Usage

if TYPE_CHECKING:
    from pytest_devmem.profiler.profile import Profile

Result = TypeVar("Result")
# The budgets of hand-made `Devmem` objects that have not been entered. One may be kept for later,
# so only its death shows that it never will be.
_hand_made: dict[weakref.ref[object], Location] = {}


def require_entered() -> None:
    """Raises Unmeasured if a hand-made budget was dropped unused since the last call."""
    __tracebackhide__ = True
    dropped = [where for handle, where in _hand_made.items() if handle() is None]
    _hand_made.clear()
    if dropped:
        raise never_entered(dropped[0])


@atexit.register
def _fail_a_script() -> None:
    if any(handle() is None for handle in _hand_made):
        _native.exit_with_failure()
        require_entered()


class _Handle(Generic[Result]):
    _result: Result | None = None

    @property
    def result(self) -> Result:
        """The block's figures. Raises RuntimeError while the block still runs."""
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
        self._policy, self._where = policy, here()
        self._budgets = [budget] if budget and not budget.opts_out else []
        self._label = str(self._where) if label is None else str(label)
        self._device = device or policy.device
        self._check: Check | None = None  # while the block runs
        self._made_in = scope.current()
        if budget and policy.in_test:
            self._made_in.unentered[self] = self._where
        elif budget:
            _hand_made[weakref.ref(self)] = self._where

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
        if self._check:
            raise RuntimeError("this window is already open; make a new one to nest")
        self._made_in.unentered.pop(self, None)
        _hand_made.pop(weakref.ref(self), None)
        self._policy.require(self._device, self._budgets)
        self._result = None
        self._check = check = Check(self._policy, self._label, self._budgets, self._device)
        if self._budgets:
            check.window.scope.open_budgets.append(self)
        if self._policy.advise and any(budget.kind == "max_peak" for budget in self._budgets):
            check.start_profile()
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        __tracebackhide__ = True
        if check := self._check:  # Otherwise its test has ended, and has abandoned it.
            if isinstance(error, KeyboardInterrupt):
                self._close(check, raised=True)
                return
            if error is not None and check.may_be_leaking():
                release_frames(error)
            verdicts = self._close(check, raised=False, error=error)
            raising = error is not None
            self._policy.settle(check.window.scope, verdicts, self._where, raising=raising)

    def _close(
        self, check: Check, *, raised: bool, error: BaseException | None = None
    ) -> list[Verdict]:
        self._check, owner = None, check.window.scope
        if self._budgets:
            owner.open_budgets.remove(self)
        verdicts = check.close(raised=raised, error=error)
        self._result = check.measurement
        owner.windows.append(check.measurement)
        return verdicts

    def already_breached(self) -> bool:
        """True if the block is over its limit, though it has not ended."""
        return self._check is not None and self._check.breached()

    def abandon(self) -> list[Verdict]:
        """Ends a block that its test never left. Its budget cannot pass."""
        if (check := self._check) is None:
            return []
        never_left = f"the block at {self._where} was entered and never left"
        verdicts = [
            verdict._replace(advice=never_left)
            if verdict.over_limit
            else verdict._replace(outcome="undecided", unmeasured=never_left)
            for verdict in self._close(check, raised=True) or judge_each(self._budgets, self.result)
        ]
        check.window.scope.verdicts += verdicts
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
