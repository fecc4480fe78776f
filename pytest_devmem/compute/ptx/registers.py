"""Keeps PTX registers in LLVM values, and in memory only where they must be.

Within a stretch of straight code, a register is just the last value that was written to it. A
register that is live from one stretch to another has a stack slot, which LLVM turns back into
values. One that is live across a pause has a slot in the thread's own memory, because other
threads run the same code in the meantime.
"""

from dataclasses import dataclass, field

from pytest_devmem.compute.ptx import abi
from pytest_devmem.compute.ptx.ir import Builder, Value
from pytest_devmem.compute.ptx.layout import align_up
from pytest_devmem.compute.ptx.syntax import Register

THREAD = Value("ptr", "%thread")


@dataclass(eq=False)
class Stretch:
    """Generated code that is entered only at its start, and has no pause inside.

    Attributes:
        ending: The instructions that leave it, which come after the registers are saved.
        successors: The labels of the stretches where the thread may go on.
        pauses: The thread pauses before it goes on to its one successor.
        inputs: The registers that it reads before it writes them.
        outputs: The last value of each register that it writes.
    """

    label: str
    lines: list[str] = field(default_factory=list)
    ending: list[str] = field(default_factory=list)
    successors: list[str] = field(default_factory=list)
    pauses: bool = False
    inputs: dict[Register, Value] = field(default_factory=dict)
    outputs: dict[Register, Value] = field(default_factory=dict)


class RegisterFile:
    """Finds a home for each register of a function, and writes out the stretches with it.

    Attributes:
        thread_size: The bytes of a thread's memory, with its header.
    """

    def __init__(self, builder: Builder, stretches: list[Stretch], resumed: list[str]) -> None:
        self._builder, self._stretches = builder, stretches
        # Sets of registers are integers with a bit for each, which keeps large kernels quick.
        read = dict.fromkeys(register for stretch in stretches for register in stretch.inputs)
        self._bits = {register: 1 << index for index, register in enumerate(read)}
        self._live = self._live_on_entry()
        kept = self._live_at(resumed)
        self.thread_size = abi.THREAD_HEADER_SIZE
        self._offsets: dict[Register, int] = {}
        self._slots: dict[Register, Value] = {}
        for register, bit in self._bits.items():
            if bit & kept:
                self._offsets[register] = offset = align_up(self.thread_size, register.type.size)
                self.thread_size = offset + register.type.size
        self.thread_size = align_up(self.thread_size, 16)

    def _live_at(self, labels: list[str]) -> int:
        live = 0
        for label in labels:
            live |= self._live[label]
        return live

    def _live_on_entry(self) -> dict[str, int]:
        bits = self._bits
        self._live = {
            each.label: sum(map(bits.__getitem__, each.inputs)) for each in self._stretches
        }
        written = {each: sum(bits.get(r, 0) for r in each.outputs) for each in self._stretches}
        changed = True
        while changed:
            changed = False
            for stretch in reversed(self._stretches):
                passing = self._live_at(stretch.successors) & ~written[stretch]
                if passing & ~self._live[stretch.label]:
                    self._live[stretch.label] |= passing
                    changed = True
        return self._live

    def _home(self, register: Register) -> Value:
        if register in self._offsets:
            return self._builder.offset(THREAD, self._offsets[register])
        if register not in self._slots:
            self._slots[register] = Value("ptr", f"%{self._builder.fresh()}")
        return self._slots[register]

    def render(self, stretches: list[Stretch]) -> tuple[list[str], str]:
        """Return the stack slots that some stretches need, and their code with its registers."""
        lines = self._builder.lines = []
        self._slots = {}
        for stretch in stretches:
            lines.append(f"{stretch.label}:")
            if stretch is self._stretches[0]:
                self._clear_unwritten(stretch)
            for register, value in stretch.inputs.items():
                lines.append(f"{value.text} = load {value.type}, {self._home(register)}")
            lines += stretch.lines
            live = self._live_at(stretch.successors)
            for register, value in stretch.outputs.items():
                if self._bits.get(register, 0) & live:
                    lines.append(f"store {value}, {self._home(register)}")
            lines += stretch.ending
        slots = [f"{slot.text} = alloca {each.type.llvm}" for each, slot in self._slots.items()]
        return slots, "\n".join(lines)

    def _clear_unwritten(self, entry: Stretch) -> None:
        """Zero what may be read before it is written. To LLVM, that read would be undefined."""
        for register, bit in self._bits.items():
            if bit & self._live[entry.label]:
                zero = Value(register.type.llvm, "zeroinitializer")
                self._builder.store(zero, self._home(register))
