"""The process that runs queries. The same code runs on a card, in a rehearsal and in a dry run.

Its argument is a file that holds a `Job`. It prints a line of JSON before and after each query.
If the job has no part, it prints one line that describes the card.
"""

import bisect
import faulthandler
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, final

import msgspec

from gpu.figures import Block, CardFacts, Figures, Outcome
from gpu.parts import PARTS, Part
from gpu.sticky import StickyErrors
from gpu.supervisor import STARTING, Job
from pytest_devmem.api.facade import Devmem
from pytest_devmem.card.start import start_dry_run
from pytest_devmem.compute.start import start_emulation
from pytest_devmem.errors import EndlessRead
from pytest_devmem.measure import runtime, scope
from pytest_devmem.measure.backend import Settings
from pytest_devmem.measure.imports import installed_version
from pytest_devmem.measure.registry import registry
from pytest_devmem.model.cards import CARDS, Card

_GPU = "GPU:0"


def _describe_card() -> Figures:
    import cupy

    facts = cupy.cuda.runtime.getDeviceProperties(0)
    card = CardFacts(
        facts["name"].decode(errors="replace"),
        facts["totalGlobalMem"],
        facts["multiProcessorCount"],
        (facts["major"], facts["minor"]),
        facts.get("l2CacheSize", 0),
    )
    torch = installed_version("torch") or ""
    return Figures(card, cupy.__version__, {}, torch, runtime.current().simulated)


@final
class _Bench:
    """Runs the queries of one part."""

    def __init__(self, part: Part, dry: bool) -> None:
        self._part, self._dry, self._devmem = part, dry, Devmem()
        registry.configure(Settings(bfc=False))  # The library's own pool is the surer one.
        self._names: dict[str, Any] = {}
        self._answers: list[tuple[str, Any]] = []
        exec(part.setup, self._names)
        self._cupy = self._names.get("cp")
        if part.sized_by:
            from cupy_backends.cuda import libs

            self._listen_to_size_queries(getattr(libs, part.sized_by))

    def _listen_to_size_queries(self, library: object) -> None:
        """Blocks are rounded, and do not say which routine asked for them."""

        def listened(name: str, query: Callable[..., Any]) -> Callable[..., Any]:
            def ask(*args: Any, **kwargs: Any) -> Any:
                answer = query(*args, **kwargs)
                self._answers.append((name, _plain(answer)))
                return answer

            return ask

        for name, function in list(vars(library).items()):
            if "ufferSize" in name or name.startswith(("spGEMM_work", "spGEMM_compute")):
                setattr(library, name, listened(name, function))

    def is_sound(self) -> bool:
        """After a kernel's fault, every CUDA call of the process fails."""
        try:
            self.synchronize()
        except Exception:
            return False
        return True

    def synchronize(self) -> None:
        if self._cupy:
            self._cupy.cuda.runtime.deviceSynchronize()
        else:
            self._names["torch"].cuda.synchronize()

    def run(self, query: str) -> Outcome:
        inputs, _, expression = query.rpartition("; ")
        names = dict(self._names)
        self._answers.clear()
        try:
            with scope.joined():  # If the inputs are in doubt, so is the figure.
                exec(inputs, names)
                if self._part.keeps_values:
                    return Outcome(value=_plain(eval(expression, names)))
                return self._measure(expression, names)
        except (Exception, EndlessRead) as error:
            return Outcome(error=repr(error), answers=tuple(self._answers))
        finally:
            names.clear()

    def _measure(self, expression: str, names: dict[str, Any]) -> Outcome:
        registry.settle()
        before, problem = self._outside_pool(), ""
        with self._devmem.profile(devices=_GPU, device_timing=False) as profile:
            try:
                names["result"] = eval(expression, names)
                self.synchronize()
            except (Exception, EndlessRead) as error:
                problem = repr(error)
        usage = profile.measurement[_GPU]
        if usage.basis == "unmeasured":
            problem = problem or f"not measured: {profile.measurement.unmeasured}"
        buffers = () if profile.thinned else profile.trace(_GPU).buffers
        starts = [buffer.start for buffer in buffers]
        blocks = tuple(Block(b.size, b.op, bisect.bisect_left(starts, b.end)) for b in buffers)
        return Outcome(
            usage.peak,
            problem,
            None if profile.thinned else blocks,
            tuple(self._answers),
            0 if problem else self._outside_pool() - before,
            low=usage.peak_low if self._dry else 0,
            high=usage.peak_high if self._dry else None,
            traced=self._dry and usage.basis == "traced",
        )

    def _outside_pool(self) -> int:
        """This also empties the pool, so that the libraries find room for their own memory."""
        if not self._cupy:
            return 0
        pool = self._cupy.get_default_memory_pool()
        pool.free_all_blocks()
        if self._dry:  # Asking for the free memory would make the figure an estimate.
            return 0
        free, total = self._cupy.cuda.runtime.memGetInfo()
        return int(total - free - pool.total_bytes())


def _plain(value: object) -> Any:
    """The device's properties include bytes, and a library may answer with NumPy's integers."""
    return json.loads(json.dumps(value, default=lambda odd: getattr(odd, "item", odd.__repr__)()))


def main(job: Job) -> None:
    faulthandler.enable()
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What a library prints must not land among the results.

    def send(result: object) -> None:
        print(json.dumps(msgspec.to_builtins(result)), file=results, flush=True)

    if card := job.dry_on:
        start_dry_run(
            Card(card.name, card.memory, card.multiprocessors, card.capability, card.l2_cache)
        )
    elif job.rehearse:
        start_emulation(CARDS["h100"], wrap=StickyErrors().wrap)
    if job.part is None:
        send(_describe_card())
        return
    bench = _Bench(PARTS[job.part], dry=card is not None)
    bench.synchronize()
    for query in job.queries:
        send(STARTING)
        outcome = bench.run(query)
        send(outcome)
        if outcome.error and not bench.is_sound():
            return  # The other queries get a new process.


if __name__ == "__main__":
    main(msgspec.json.decode(Path(sys.argv[1]).read_bytes(), type=Job))
