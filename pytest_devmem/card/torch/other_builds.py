"""A build of PyTorch that cannot run on the simulated card."""


def install() -> None:
    """Called once such a build has been imported."""
