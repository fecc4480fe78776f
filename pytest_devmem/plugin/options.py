"""Each option once, as a flag and as its ini twin. The command line wins."""

import argparse
import functools
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, final

import pytest

from pytest_devmem.plugin.internals import typed_setting

if TYPE_CHECKING:
    from pytest_devmem.model.cards import Card
    from pytest_devmem.model.tolerance import Tolerance

DEBUG_MODES = ("guard", "nan")
_SIMULATIONS = ("dry_run", "emulate")
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "no", "off", "0"), False)


@final
class Options:
    """What a run was asked for. Each attribute has the name of its option."""

    report = dry_run = emulate = trust_estimates = require_gpu = False
    advise = save = prune = compare = strict = strict_compare = spread_gpus = False
    op_hooks = True
    emulate_limit: int | None = None
    profile: Path | None = None
    baseline: Path
    gpus = 1
    gpu: "Card | None" = None
    gpu_memory: int | None = None
    world_size: int | None = None
    allocator: str | None = None
    max_peak: int | None = None
    device: str | None = None
    tolerance: "Tolerance | None" = None
    debug: frozenset[str] = frozenset()
    skip_frames: tuple[str, ...] = ()

    def __init__(self) -> None:
        self.files: dict[str, Path] = {}  # the reports to write, by their module in `reports`
        self.automatic: set[str] = set()  # the simulations that are only for a machine with no GPU

    @functools.cached_property
    def shows_figures(self) -> bool:
        """True if some report is asked for."""
        return self.report or bool(self.files)

    @functools.cached_property
    def keeps_curves(self) -> bool:
        """Only these reports have room for curves and advice."""
        return "json_report" in self.files or "html" in self.files

    @functools.cached_property
    def records_all_stacks(self) -> bool:
        """True if tests with no budget need callers and layers too. Recording them costs time."""
        return self.keeps_curves or self.compare or self.save

    @functools.cached_property
    def declares_for_all(self) -> bool:
        """True if even a test with no marker gets a budget or an allocator."""
        return bool(self.max_peak is not None or self.debug or self.allocator)

    @functools.cached_property
    def measures_all(self) -> bool:
        """True if even a test with no marker is measured."""
        outputs = self.report or self.files or self.profile
        return bool(outputs or self.save or self.compare or self.debug or self.max_peak is not None)


KEY = pytest.StashKey[Options]()


def _lazy(module: str, name: str) -> Callable[[str], object]:
    return lambda text: getattr(importlib.import_module(f"pytest_devmem.{module}"), name)(text)


def _boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise ValueError(f"{text!r} is neither true nor false")
    return _BOOLEANS[text.lower()]


def _gpus(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= 63):
        raise ValueError(f"{text!r} is not a number from 1 to 63")
    return int(text)


def _memory(text: str) -> object:
    if not (size := _size(text)):
        raise ValueError("a card needs more than 0 bytes")
    return size


def _allocator(text: str) -> str:
    if text.lower() not in ("bfc", "native"):
        raise ValueError(f"{text!r} is not an allocator: choose bfc or native")
    return text.lower()


def _packages(text: str) -> tuple[str, ...]:
    """Only the spelling is checked here. A package may not be on `sys.path` before collection."""
    from pytest_devmem.measure.imports import check_name

    return tuple(map(check_name, text.replace(",", " ").split()))


def parse_debug(text: str) -> frozenset[str]:
    """The debug allocators that a flag or marker lists. Raises ValueError for another word."""
    modes = frozenset(text.lower().replace(",", " ").split()) - {"none"}
    if unknown := sorted(modes - set(DEBUG_MODES)):
        raise ValueError(f"{unknown[0]!r} is not a debug allocator: choose guard, nan or none")
    return modes


class _Option(NamedTuple):
    name: str
    parse: Callable[[str], object]
    metavar: str | None  # None for a switch
    help: str
    reporter: str = ""  # the module in `reports` that writes this file


def _size(text: str) -> int:
    from pytest_devmem.model.sizes import bare_fraction, parse_size

    if bare_fraction(text) is not None:
        raise ValueError(f"{text} has no unit: write one, as in '{text} GiB'")
    return parse_size(text)


OPTIONS = (
    _Option("report", _boolean, None, "print a table of each test's memory"),
    _Option("json", Path, "PATH", "write a JSON report", "json_report"),
    _Option("html", Path, "PATH", "write an HTML report", "html"),
    _Option("markdown", Path, "PATH", "write a summary for a CI job or pull request", "markdown"),
    _Option("profile", Path, "DIR", "write each test's Perfetto trace and XSpace"),
    _Option("max_peak", _size, "SIZE", "the budget of tests that declare none"),
    _Option("device", _lazy("model.devices", "parse_device"), "DEVICE", "the default device"),
    _Option("allocator", _allocator, "bfc|native", "run every measured test on this allocator"),
    _Option("op_hooks", _boolean, None, "see each NumPy and CuPy op; on by default"),
    _Option("require_gpu", _boolean, None, "a budget on an absent GPU is an error, not a skip"),
    _Option("strict", _boolean, None, "fail a test whose budget ends undecided or is not judged"),
    _Option("advise", _boolean, None, "say what to change when a peak is over budget"),
    _Option("skip_frames", _packages, "PACKAGE,...", "blame the callers of these packages"),
    _Option("debug", parse_debug, "guard,nan", "catch overruns, and reads of unset memory"),
    _Option(
        "dry_run", _boolean, None, "simulate the GPU; as a setting, auto does so if none is found"
    ),
    _Option(
        "emulate", _boolean, None, "a dry run that computes values; the setting also takes auto"
    ),
    _Option("emulate_limit", _size, "SIZE", "leave out work on larger arrays and tensors"),
    _Option("gpu", _lazy("model.cards", "find_card"), "CARD", "the card to simulate, such as l4"),
    _Option("gpu_memory", _memory, "SIZE", "the simulated card's memory"),
    _Option("gpus", _gpus, "N", "how many cards to simulate"),
    _Option("world_size", _lazy("model.sizes", "parse_positive"), "N", "be rank 0 of N like ranks"),
    _Option("trust_estimates", _boolean, None, "judge a dry run as if it were real"),
    _Option("save", _boolean, None, "record the peaks of tests that do not fail in the baseline"),
    _Option("prune", _boolean, None, "save, and remove every entry that this run did not measure"),
    _Option("compare", _boolean, None, "fail tests whose peak grew past the baseline"),
    _Option("strict_compare", _boolean, None, "compare, and fail on a lost or missing guard too"),
    _Option("baseline", Path, "PATH", "the baseline file (default: devmem-baseline.json)"),
    _Option(
        "tolerance",
        _lazy("model.tolerance", "parse_tolerance"),
        "5%,1MiB",
        "growth to allow: a share, a size, or the larger of both (default: 1 percent)",
    ),
    _Option("spread_gpus", _boolean, None, "give each xdist worker a GPU of its own"),
)


def _flag(option: _Option) -> str:
    return f"--devmem-{option.name.replace('_', '-')}"


def add_options(parser: pytest.Parser) -> None:
    """Declares each option's flag and setting, and for a switch the flag that undoes it."""
    group = parser.getgroup("devmem", "memory budgets")
    for option in OPTIONS:
        flag, name = _flag(option), f"devmem_{option.name}"
        parser.addini(name, option.help)
        if option.metavar:
            group.addoption(flag, dest=name, metavar=option.metavar, help=option.help)
            continue
        switch: dict[str, Any] = {"dest": name, "action": "store_const"}
        group.addoption(flag, const="true", help=f"{option.help} (undo: --no-{flag[2:]})", **switch)
        group.addoption(f"--no-{flag[2:]}", const="false", help=argparse.SUPPRESS, **switch)


def _setting(config: pytest.Config, option: _Option) -> str:
    name = f"devmem_{option.name}"
    try:
        value = typed_setting(config, name)
    except (TypeError, ValueError) as error:
        raise pytest.UsageError(f"{name}: {error}") from None
    if option.parse is Path and not isinstance(value, str):
        raise pytest.UsageError(f"{name}: {value!r} is not a path: write one in quotes")
    if option.parse is Path and value.strip().lower() in ("true", "false"):  # type: ignore[attr-defined]
        raise pytest.UsageError(f"{name}: {value!r} is not a path: write one, or none")
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value).strip()
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    return text[1:-1].strip() if quoted else text


def read_into(options: Options, config: pytest.Config, arguments: object) -> None:
    """Joins the parsed `arguments` and the settings. Raises a usage error that names a bad one.

    The reports' paths are read first, so that those files can tell of that error.
    """
    options.baseline = config.rootpath / "devmem-baseline.json"
    for option in sorted(OPTIONS, key=lambda option: not option.reporter):
        name = f"devmem_{option.name}"
        given = getattr(arguments, name, None)
        text = _setting(config, option) if given is None else given.strip()
        if not text or (text.lower() == "none" and option.metavar):
            continue
        if option.name in _SIMULATIONS and text.lower() == "auto":
            options.automatic.add(option.name)
            text = "true"
        try:
            value = option.parse(text)
        except ValueError as error:
            also = " (or auto)" if option.name in _SIMULATIONS else ""
            source = name if given is None else _flag(option)
            raise pytest.UsageError(f"{source}: {error}{also}") from None
        if isinstance(value, Path):
            base = config.rootpath if given is None else config.invocation_params.dir
            value = base / value.expanduser()
            if option.reporter:
                options.files[option.reporter] = value
                continue
        setattr(options, option.name, value)
    # Each implies its plain form, unless the command line turns that off.
    for wider, plain in (("strict_compare", "compare"), ("prune", "save")):
        if getattr(arguments, f"devmem_{plain}", None) == "false":
            setattr(options, wider, False)
        setattr(options, plain, getattr(options, plain) or getattr(options, wider))
    if options.strict_compare and getattr(arguments, "devmem_strict", None) != "false":
        options.strict = True
    # Emulation is a kind of dry run, so turning that off also undoes a setting that asks for it.
    dry_run_turned_off = getattr(arguments, "devmem_dry_run", None) == "false"
    if dry_run_turned_off and getattr(arguments, "devmem_emulate", None) is None:
        options.emulate = False
    if not options.op_hooks and (options.advise or options.profile):
        needs = "--devmem-advise" if options.advise else "--devmem-profile"
        raise pytest.UsageError(f"{needs} needs op hooks, which are off: add --devmem-op-hooks")
