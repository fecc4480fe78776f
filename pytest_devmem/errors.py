"""The exceptions and warnings that users see."""

import importlib
from collections.abc import Callable


class _BudgetFailure(AssertionError):
    """A failure that can report its own end, when its traceback shows who caught it."""

    __slots__ = ("on_discard",)  # A slot, so that it is not pickled with the exception.
    on_discard: Callable[[BaseException], None]

    def __del__(self) -> None:
        if hasattr(self, "on_discard"):
            self.on_discard(self)


class BudgetExceeded(_BudgetFailure):
    """A declared bound was broken.

    It is an `AssertionError`, so xfail, reruns and JUnit treat it as any failed assertion. The
    message gives the figure, the limit and the lines that hold the memory.
    """


class Unmeasured(_BudgetFailure):
    """A budget cannot pass, because its memory was not measured.

    The message gives the cause, such as a backend that could not start or a `with` block that
    was never left. It is an `AssertionError`, and fails the test.
    """


class Undecided(RuntimeError):
    """A dry run does not know enough to answer.

    A test that raises it is skipped, with the message as the reason. From `largest_fit`, `likely`
    is the answer by the estimates alone, if there is one.
    """

    likely: int | None = None


class NotSimulated(Undecided):
    """The simulated card has no stand-in for a call. The message names the call."""


class EndlessRead(BaseException):
    """Stops a loop that waits on a value, where a dry run answers every read with zeros.

    It is no `Exception`, so that a retry loop cannot swallow it.
    """


class Unsupported(RuntimeError):
    """This platform, or this version of a library, cannot do what was asked."""


class FileRefused(ValueError):
    """A stored file cannot be read or written. It has been left as it was."""


class DevmemWarning(UserWarning):
    """A budget held, but may not be checking what its author meant."""


def never_entered(where: object) -> Unmeasured:
    """The failure of a budget that was made at `where`, and never used as a block."""
    return Unmeasured(f"the budget at {where} measured nothing: use it in a `with` statement")


def why_no_native_module() -> ImportError | None:
    """The error in loading the compiled module, without which nothing can be measured."""
    try:
        importlib.import_module("pytest_devmem._native")
    except ImportError as error:
        return error
    return None


def is_out_of_memory(error: BaseException | None) -> bool:
    """CuPy's and NumPy's errors are MemoryErrors. PyTorch's is known only by its name."""
    return isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
