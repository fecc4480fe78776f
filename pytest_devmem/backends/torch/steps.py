"""Ends a training script once its optimisers have made some steps."""

import functools
import sys
import weakref
from typing import Any, final

from pytest_devmem.measure.imports import when_imported


@final
class Counter:
    """Raises SystemExit once every optimiser has made `most` steps, or one would make more.

    Attributes:
        made: The most steps that any optimiser has made.
    """

    made = 0

    def __init__(self, most: int) -> None:
        self._most, self._counts = most, weakref.WeakKeyDictionary[Any, int]()
        when_imported("torch", self._install)

    def _install(self) -> None:
        from pytest_devmem.backends.torch.private import never_compiled

        module: Any = sys.modules["torch.optim.optimizer"]
        create, self._is_traced = module.Optimizer.__init__, module.torch.compiler.is_compiling

        @functools.wraps(create)
        def counted(optimiser: Any, *args: Any, **kwargs: Any) -> None:
            create(optimiser, *args, **kwargs)
            self._counts[optimiser] = 0

        module.Optimizer.__init__ = counted
        module.register_optimizer_step_pre_hook(never_compiled(self._before))
        module.register_optimizer_step_post_hook(never_compiled(self._after))

    def _before(self, optimiser: Any, args: object, kwargs: object) -> None:
        if not self._is_traced() and self._counts.get(optimiser) == self._most:
            raise SystemExit(0)

    def _after(self, optimiser: Any, args: object, kwargs: object) -> None:
        if self._is_traced():
            return
        self._counts[optimiser] = self._counts.get(optimiser, 0) + 1
        self.made = max(self.made, self._counts[optimiser])
        if min(self._counts.values()) >= self._most:
            raise SystemExit(0)
