"""The ways in which a launch fails."""


class InvalidLaunch(ValueError):
    """A card would refuse this grid, block, shared memory or list of arguments. Nothing ran."""


class KernelError(RuntimeError):
    """A kernel used a bad address, failed an assertion or did not end. It may have partly run."""
