"""The kernels and FFT plans that a session saw being built."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import final

from pytest_devmem.measure.backend import Program
from pytest_devmem.model.sizes import format_size
from pytest_devmem.model.text import counted, printable
from pytest_devmem.profiler.metrics import total


@final
@dataclass(frozen=True)
class Programs:
    """A program's id, which ops give as `hlo_module_id`, is its position plus one."""

    items: tuple[Program, ...]
    cache_hits: int  # kernels loaded from the disk cache, and FFT plans that were reused

    def __iter__(self) -> Iterator[Program]:
        return iter(self.items)

    def __len__(self) -> int:
        return len(self.items)

    @property
    def count(self) -> int:
        return len(self.items)

    @property
    def total_size(self) -> int | None:
        return total(program.size for program in self.items)

    @property
    def compile_time_ps(self) -> int | None:
        return total(program.compile_time_ps for program in self.items)

    def summary(self) -> str:
        def size(value: int | None) -> str:
            return "unknown" if value is None else format_size(value)

        time = self.compile_time_ps
        built = "" if time is None else f", built in {time / 1e9:.1f} ms"
        head = (
            f"{counted(self.count, 'program')}, size {size(self.total_size)}{built}, "
            f"{counted(self.cache_hits, 'cache hit')}"
        )
        largest = sorted(self.items, key=lambda program: -(program.size or 0))
        rows = (f"  {size(p.size):>9}  {p.kind:<8}  {printable(p.name)}" for p in largest)
        return "\n".join([head, *rows])

    __str__ = summary
