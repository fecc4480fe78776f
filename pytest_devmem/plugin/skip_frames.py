"""`--devmem-skip-frames`, which takes effect once collection has completed `sys.path`."""

import importlib

import pytest

from pytest_devmem.plugin.options import Options


def install(session: pytest.Session, options: Options) -> None:
    """Ends the run with an error if one of the packages cannot be found."""
    config = session.config
    try:
        importlib.import_module("pytest_devmem._native")
    except ImportError:  # The runner will fail each budget with this cause.
        return
    from pytest_devmem.measure.sites import skip_packages

    try:
        config.add_cleanup(skip_packages(options.skip_frames))
    except ValueError as error:
        given = config.getoption("devmem_skip_frames") is not None
        message = f"{'--devmem-skip-frames' if given else 'devmem_skip_frames'}: {error}"
        if not hasattr(config, "workerinput"):
            raise pytest.UsageError(message) from None
        # xdist drops a worker's usage error, but shows its collection errors.
        session.items.clear()
        config.hook.pytest_collectreport(report=pytest.CollectReport("", "failed", message, []))
