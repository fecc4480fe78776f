"""A parsed module, together with what describing it and translating it both need to know."""

from pytest_devmem.compute.ptx.calls import CallGraph
from pytest_devmem.compute.ptx.layout import Layout
from pytest_devmem.compute.ptx.parser import parse
from pytest_devmem.compute.ptx.pointers import Pointers
from pytest_devmem.compute.ptx.subnormals import cpu_can_flush
from pytest_devmem.compute.ptx.uniform import assigned_once


class Analysis:
    """Parses PTX text and works out its calls, its addresses and each kernel's accesses.

    With `aliased`, different arguments of a kernel may point to the same memory.
    """

    def __init__(self, ptx: str, *, aliased: bool = False) -> None:
        self.aliased = aliased
        self.program = parse(ptx)
        self.calls = CallGraph(self.program)
        self.layout = Layout(self.program, self.calls)
        self.kernels = [f for f in self.program.functions if f.is_kernel and f.body is not None]
        pointers = Pointers(self.program, self.calls)
        self.accesses = {kernel: pointers.accesses(kernel) for kernel in self.kernels}
        self.assigned_once = assigned_once(self.program)
        self.cpu_flushes = cpu_can_flush(self.program)
