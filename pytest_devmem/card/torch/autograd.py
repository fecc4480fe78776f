"""Makes the lifetime of `torch.autograd.grad`'s results the same in every run.

Autograd's thread wakes its caller while it still holds the results. Whether a result that the
caller drops is freed before the next allocation would then depend on the scheduler.
"""

import functools
import time
from typing import Any

import torch

from pytest_devmem.backends.torch.private import never_compiled

# A result that something else holds as well never becomes the caller's alone.
_MOST_SECONDS = 0.05


def _wait_for_sole_use(results: list[Any]) -> None:
    deadline = time.monotonic() + _MOST_SECONDS
    with torch._C.DisableTorchFunction():
        while any(each.is_cuda and each._use_count() > 1 for each in results):
            if time.monotonic() > deadline:
                return
            time.sleep(1e-5)


def install() -> None:
    """Wraps the call through which `grad` starts the engine."""
    tensor, run = torch.Tensor, torch.autograd._engine_run_backward

    @functools.wraps(run)
    def run_and_wait(outputs: Any, gradients: Any = (), *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        results = run(outputs, gradients, *args, **kwargs)
        if results:
            given = set(map(id, gradients))
            _wait_for_sole_use([r for r in results if type(r) is tensor and id(r) not in given])
        return results

    torch.autograd._engine_run_backward = never_compiled(run_and_wait)
