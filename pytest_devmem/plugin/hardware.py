"""Chooses what a process runs on: the dry run, the emulator, or its share of the real GPUs."""

import os
from collections.abc import Callable, Sequence
from typing import Any, final

import pytest

from pytest_devmem.errors import Unsupported, why_no_native_module
from pytest_devmem.measure.driver import real_gpus
from pytest_devmem.plugin.internals import uncaptured
from pytest_devmem.plugin.options import Options

_SLOT = "PYTEST_DEVMEM_SLOT"


def _visible() -> list[str]:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return [str(number) for number in range(len(real_gpus()))]
    names = [name.strip() for name in listed.split(",")]
    # CUDA stops at the first entry that names no device.
    return names[: next((i for i, name in enumerate(names) if name in ("", "-1")), len(names))]


def prepare(config: pytest.Config, options: Options) -> None:
    """Settles the hardware before any conftest is imported, and notes the choice in `options`."""
    slot = os.environ.pop(_SLOT, None)
    if options.spread_gpus and slot is not None and (gpus := _visible()):
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus[int(slot) % len(gpus)]
    if options.automatic and real_gpus():
        for name in options.automatic:
            setattr(options, name, False)
    if options.dry_run or options.emulate:
        options.dry_run = _simulate(config, options)
        options.emulate = options.emulate and options.dry_run
    if options.world_size and not (options.dry_run or why_no_native_module()):
        raise pytest.UsageError("--devmem-world-size needs a simulated card: add --devmem-emulate")


def _simulate(config: pytest.Config, options: Options) -> bool:
    """Starts the simulated card. False if there is nothing to put it under."""
    if why_no_native_module():  # The runner will fail each budget with this cause.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The tests were not meant for a real card.
        return False
    from pytest_devmem.card.start import can_simulate, start_dry_run
    from pytest_devmem.plugin.simulation import CollectionReads

    asked = {name for name in ("dry_run", "emulate") if getattr(options, name)}
    if asked <= options.automatic and not can_simulate():
        return False
    cards = options.gpu, options.gpu_memory, options.gpus, options.world_size
    try:
        if options.emulate:
            from pytest_devmem.compute.start import start_emulation

            start_emulation(*cards, options.emulate_limit, progress=_progress_writer(config))
        else:
            start_dry_run(*cards)
    except Unsupported as error:
        flag = "--devmem-emulate" if options.emulate else "--devmem-dry-run"
        raise pytest.UsageError(f"{flag}: {error}") from None
    if options.save or options.compare:
        # Otherwise cupy.testing draws a test's dtypes at random, and a guard that ends at the
        # first read would see other dtypes in each run.
        os.environ.setdefault("CUPY_TEST_FULL_COMBINATION", "1")
    CollectionReads(config, trusted=options.trust_estimates)
    return True


def _progress_writer(config: pytest.Config) -> Callable[[str], object]:
    """Writes past pytest's capture from any thread, to the stream that xdist's workers share."""
    with uncaptured(config):
        standard_error = os.dup(2)  # It stays open, as the emulator outlives the session.
    return lambda line: os.write(standard_error, os.fsencode(f"\ndevmem: {line}\n"))


@final
class Spreading:
    """The controller's part of `--devmem-spread-gpus`."""

    _workers = 0

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self, specs: Sequence[Any]) -> None:
        """Numbers the workers. One that replaces a crashed one gets its spec, and so its GPU."""
        self._workers = len(specs)
        for slot, spec in enumerate(specs):
            spec.env[_SLOT] = str(slot)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        """Says so if not every worker had a GPU of its own."""
        gpus = len(_visible())
        if not 0 < self._workers <= gpus:
            problem = "they had to share" if gpus and self._workers else "it had no effect"
            line = f"--devmem-spread-gpus: {self._workers} workers and {gpus} GPUs, so {problem}"
            terminalreporter.write_line(line, yellow=True)
