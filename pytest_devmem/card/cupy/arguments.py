"""Checks that a kernel is called with enough arguments."""

import functools
from collections.abc import Callable
from typing import Any

from pytest_devmem.model.text import counted


@functools.cache
def checking_module_type() -> Any:
    """CuPy's class of modules, changed so that its kernels refuse too few arguments.

    The driver gets a bare table of arguments, without its length, and reads an entry for each
    of the kernel's parameters. Only the call can tell whether the table is long enough. An
    instance is made with a function from a kernel's handle to its number of parameters.
    """
    from cupy.cuda import function

    class Function(function.Function):  # type: ignore[misc]
        def __call__(self, grid: Any, block: Any, args: Any, *rest: Any, **options: Any) -> None:
            __tracebackhide__ = True
            args, needed = tuple(args), self.module.count_parameters(self.ptr)
            if len(args) < needed:
                takes = counted(needed, "argument")
                raise TypeError(f"the kernel {self.kernel_name} takes {takes}, not {len(args)}")
            super().__call__(grid, block, args, *rest, **options)

    class Module(function.Module):  # type: ignore[misc]
        def __init__(self, count_parameters: Callable[[int], int]) -> None:
            super().__init__()
            self.count_parameters = count_parameters

        def get_function(self, name: str | bytes) -> Function:
            name = name.decode() if isinstance(name, bytes) else name
            kernel = Function(self, name)
            kernel.kernel_name = name
            return kernel

    return Module
