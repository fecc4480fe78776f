"""The exceptions and warnings that users see."""


class BudgetExceeded(AssertionError):
    """A declared bound was broken."""


class Unmeasured(AssertionError):
    """A budget cannot pass, because its memory was not measured."""


class Undecided(RuntimeError):
    """A dry run does not know enough to answer. In a test this is a skip."""


class NotSimulated(Undecided):
    """The dry run has no stand-in for a call. In a test this is a skip."""


class EndlessRead(BaseException):
    """Stops a dry run's loop that waits on a value. `except Exception` must not hold it."""


class Unsupported(RuntimeError):
    """This platform, or this version of a library, cannot do what was asked."""


class FileRefused(ValueError):
    """A stored file cannot be read or written. It has been left as it was."""


class DevmemWarning(UserWarning):
    """A budget may not be checking what its author meant."""
