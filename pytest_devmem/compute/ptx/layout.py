"""Gives variables and functions their addresses."""

from collections.abc import Iterable

from pytest_devmem.compute.ptx.calls import CallGraph
from pytest_devmem.compute.ptx.syntax import Function, ParsedModule, Variable

# A function's address is only a number, which a call through a pointer looks up. A wrong pointer
# is then an error of the kernel, and not a jump to arbitrary host code.
_FIRST_FUNCTION_ADDRESS = 0x1000
# Kernels cast arrays of bytes to wider types, which works if a card happens to align them. The
# emulator cannot know where a card would put them, so it aligns all of them for any access.
WIDEST_ACCESS = 16


def align_up(size: int, align: int) -> int:
    """Round `size` up to a multiple of `align`."""
    return -(-size // align) * align


class Region:
    """Variables that lie one after another, each at its own alignment or at `least_align`."""

    def __init__(self, variables: Iterable[Variable] = (), least_align: int = 1) -> None:
        self._least_align = least_align
        self.offsets: dict[Variable, int] = {}
        self.size = 0
        self.align = 16
        for variable in variables:
            self.place(variable)

    def place(self, variable: Variable) -> int:
        """Return a variable's offset, after adding it to the end if it is new."""
        if variable not in self.offsets:
            self.offsets[variable] = align_up(self.size, max(variable.align, self._least_align))
            self.size = self.offsets[variable] + variable.size
            self.align = max(self.align, variable.align)
        return self.offsets[variable]


class Layout:
    """The addresses in one module.

    Attributes:
        data: The global and constant variables. They live as long as the loaded module.
    """

    def __init__(self, program: ParsedModule, calls: CallGraph) -> None:
        self._calls = calls
        self._functions = program.functions
        defined = [variable for variable in program.variables if not variable.external]
        self.data = Region((v for v in defined if v.space in ("global", "const")), WIDEST_ACCESS)
        self._shared_by_functions = [
            variable
            for function in program.functions
            if not function.is_kernel
            for variable in self.static_shared(function)
        ]

    def static_shared(self, function: Function) -> list[Variable]:
        """Return the shared variables of fixed size that a function or its callees use."""
        return [each for each in self._calls.variables(function, "shared") if not each.external]

    def shared(self, function: Function) -> Region:
        """Return a function's view of static shared memory.

        The variables of device functions come first, so they have one address in every kernel.
        """
        return Region([*self._shared_by_functions, *self.static_shared(function)], WIDEST_ACCESS)

    def function_address(self, function: Function) -> int:
        """Return the value of a pointer to a function."""
        return _FIRST_FUNCTION_ADDRESS + 16 * self._functions.index(function)
