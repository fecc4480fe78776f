"""Runs a file's queries on the simulated card, and prints where the dry run differs."""

from collections import Counter
from itertools import zip_longest
from pathlib import Path

from gpu import figures, supervisor
from gpu.figures import Figures, Outcome
from gpu.parts import PARTS, device
from pytest_devmem.backends.torch import builds
from pytest_devmem.errors import FileRefused
from pytest_devmem.measure.imports import installed_version
from pytest_devmem.model.text import printable

_EXACT, _WRONG, _LEFT_OUT = "exact", "WRONG", "not compared"


def run(path: Path, *, rehearse: bool) -> int:
    """Compares a file's figures, and gives the exit status."""
    real = figures.read(path)
    if real.simulated and not rehearse:
        raise FileRefused(f"{path} is from a rehearsal, and not from a card")
    return status(compare(real))


def compare(real: Figures) -> Counter[str]:
    """How many queries got each verdict. Only our own queries run, whatever the file holds."""
    for title, recorded in (("CuPy", real.cupy), ("torch", real.torch)):
        if recorded and recorded != (installed := installed_version(title.lower())):
            print(printable(f"warning: the figures are from {title} {recorded}, not {installed}"))
    dry: dict[str, Outcome] = {}
    excuses = {query: found.error for query, found in real.workloads.items() if found.error}
    for name, part in PARTS.items():
        queries = [q for q in part.queries if q in real.workloads and q not in excuses]
        if part.library == "torch" and (reason := builds.why_not_traced()):
            excuses |= dict.fromkeys(queries, reason)
        else:
            dry.update(supervisor.outcomes(supervisor.Job(name, tuple(queries), real.card)))

    verdicts: Counter[str] = Counter()
    for query, found in real.workloads.items():
        if query in device.QUERIES and query != device.ATTRIBUTES:
            continue  # A version or the free memory is a record, and no claim of the dry run.
        if query not in dry:
            verdict, detail = _LEFT_OUT, excuses.get(query, "it has left the corpus")
        else:
            verdict, detail = _judge(found, dry[query])
        verdicts[verdict] += 1
        if verdict != _EXACT:
            print(printable(f"{verdict:<12}  {query}: {detail}"))
    print(
        f"{printable(real.card.name)}: {verdicts.total()} workloads, {verdicts[_EXACT]} exact, "
        f"{verdicts[_WRONG]} wrong, {verdicts[_LEFT_OUT]} not compared"
    )
    return verdicts


def status(verdicts: Counter[str]) -> int:
    """The exit status. A comparison of nothing is no success."""
    return 1 if verdicts[_WRONG] else 3 if verdicts[_LEFT_OUT] == verdicts.total() else 0


def _judge(real: Outcome, dry: Outcome) -> tuple[str, str]:
    if dry.error:
        # After a read, or a call that is not simulated, the dry run claims no upper bound.
        return _LEFT_OUT if dry.high is None and dry.blocks is not None else _WRONG, dry.error
    if isinstance(dry.value, dict):
        known = real.value if isinstance(real.value, dict) else {}
        if not known.keys() & dry.value.keys():
            return _LEFT_OUT, "the card gave none of the attributes that are simulated"
        differences = [
            f"{name} is {known[name]}, dry {value}"
            for name, value in dry.value.items()
            if known.get(name, value) != value
        ]
        return _WRONG if differences else _EXACT, ", ".join(differences)
    detail = f"real {real.peak:,}, dry {dry.peak:,} (from {dry.low} to {dry.high})"
    if real.peak < dry.low or (dry.high is not None and real.peak > dry.high):
        return _WRONG, detail
    if dry.traced and real.blocks is not None and dry.blocks is not None:
        sizes = ([block.size for block in each] for each in (real.blocks, dry.blocks))
        for number, (on_card, traced) in enumerate(zip_longest(*sizes), 1):
            if on_card != traced:
                return _WRONG, f"allocation {number} is real {on_card}, dry {traced}"
    return _EXACT if real.peak == dry.peak else "in bounds", detail
