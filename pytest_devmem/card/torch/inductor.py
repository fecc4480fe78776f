"""`torch.compile` with Inductor. Its generated code runs and allocates, but no kernel is compiled.

Where Inductor would time kernels to choose between two plans, it is given one, and the figures get
a range for the other.
"""

import contextlib
import os
import re
import sys
import tempfile
import zlib
from collections import Counter
from collections.abc import Callable
from typing import Any, final

from pytest_devmem._native import Role
from pytest_devmem.card import doubts
from pytest_devmem.card.simulated import SimulatedCard, StandIn
from pytest_devmem.measure import scope
from pytest_devmem.measure.imports import patch_on_import
from pytest_devmem.measure.sites import add_source

_SIGNATURE = re.compile(r"^def \w+\((.*?)\):", re.MULTILINE | re.DOTALL)
_CHANGED = re.compile(r"'mutated_arg_names': \[(.*?)\]")


@final
class _Kernel:
    """A generated Triton kernel. It allocates nothing, and what it would write becomes unknown."""

    def __init__(self, source: str, spoil: StandIn | None) -> None:
        names = [each.strip() for each in _SIGNATURE.findall(source)[-1].split(",")]
        changed = "".join(_CHANGED.findall(source))
        self._only_read = {
            n
            for n, name in enumerate(names)
            if name.startswith("in_ptr") and repr(name) not in changed
        }
        self._spoil = spoil

    def run(self, *args: Any, **kwargs: Any) -> None:
        if self._spoil:
            self._spoil([each for n, each in enumerate(args) if n not in self._only_read])


def _compile_id() -> object:
    return sys.modules["torch._guards"].CompileContext.current_compile_id()


def _bytes(shape: Any, dtype: Any) -> int:
    size = int(dtype.itemsize)
    for length in shape:
        size *= int(getattr(getattr(length, "node", None), "hint", None) or length)
    return size


@final
class _Inductor:
    """Each public method patches one module."""

    def __init__(self, card: SimulatedCard) -> None:
        self._card, self._spoil = card, card.function("torch", "triton", None)
        # By compilation: what the other plans might save, and what they might take on top.
        self._less, self._more = Counter[object](), Counter[object]()

    def config(self, module: Any) -> None:
        """A graph from a cache would skip the choices below, and workers would have no work."""
        module.compile_threads, module.fx_graph_cache, module.fx_graph_remote_cache = (
            1,
            False,
            False,
        )
        module.autotune_remote_cache = module.bundled_autotune_remote_cache = False

    def cache_dir_utils(self, module: Any) -> None:
        """A later run on a card must find nothing of ours, so each cache gets a twin."""
        home = os.path.join(tempfile.gettempdir(), f"devmem-inductor-{os.getuid()}")
        add_source(home, Role.skipped)

        def cache_dir() -> str:
            users = os.environ.get("TORCHINDUCTOR_CACHE_DIR") or module.default_cache_dir()
            twin = os.path.join(home, f"{zlib.crc32(os.fsencode(os.path.abspath(users))):08x}")
            os.makedirs(home, 0o700, exist_ok=True)
            if os.stat(home).st_uid != os.getuid():  # Code is loaded from there.
                raise PermissionError(f"{home} belongs to another user")
            os.makedirs(twin, exist_ok=True)
            return twin

        module.cache_dir = cache_dir

    def async_compile(self, module: Any) -> None:
        compile_ = module.AsyncCompile.triton

        def triton(compiler: Any, name: str, source: str, device_str: str = "cuda") -> Any:
            if device_str == "cuda":
                return _Kernel(source, self._spoil)
            return compile_(compiler, name, source, device_str)

        module.AsyncCompile.triton = triton

    def pad_mm(self, module: Any) -> None:
        """Padding a product copies its operands and its result, so it is the larger plan."""
        should_pad = module._should_pad

        def noting(match: Any, left: Any, right: Any, *args: Any, **kwargs: Any) -> Any:
            if pads := should_pad(match, left, right, *args, **kwargs):
                shapes = (left.shape, right.shape, (*left.shape[:-1], right.shape[-1]))
                self._less[_compile_id()] += sum(_bytes(each, left.dtype) for each in shapes)
            return pads

        module.get_cached_should_pad, module._should_pad = lambda key: True, noting

    def select_algorithm(self, module: Any) -> None:
        """Under max-autotune, a template might fuse a product's result away, or split the sum."""
        select = module.AlgorithmSelectorCache.__call__

        def choose(
            cache: Any, name: str, choices: Any, nodes: Any, layout: Any, *args: Any, **kwargs: Any
        ) -> Any:
            choices = [each for each in choices if each is not None]
            if len(choices) > 1 and layout.device.type == "cuda":
                hints = sys.modules["torch._inductor.virtualized"].V.graph.sizevars
                hint = getattr(hints, "optimization_hint", None) or hints.size_hint
                size = _bytes(map(hint, layout.size), layout.dtype)
                self._less[_compile_id()] += size
                self._more[_compile_id()] = max(self._more[_compile_id()], 4 * size)
                libraries = (c for c in choices if isinstance(c, module.ExternKernelCaller))
                choices = [next(libraries, choices[0])]
            return select(cache, name, choices, nodes, layout, *args, **kwargs)

        module.AlgorithmSelectorCache.__call__ = choose

    def joint_graph(self, module: Any) -> None:
        """Inductor works out constants in tensors of one item, which a dry run cannot read."""
        torch: Any = sys.modules["torch"]

        def on_the_host(value: Any) -> Any:
            return torch.device("cpu") if isinstance(value, torch.device) else value

        def moving(mode: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            named = {name: on_the_host(value) for name, value in (kwargs or {}).items()}
            return function(*map(on_the_host, args), **named)

        mode = type(
            "OnTheHost", (torch.overrides.TorchFunctionMode,), {"__torch_function__": moving}
        )

        def folding(method: Callable[..., Any]) -> Callable[..., Any]:
            def fold(*args: Any, **kwargs: Any) -> Any:
                with contextlib.nullcontext() if scope.current().computes else mode():
                    return method(*args, **kwargs)

            return fold

        folder = module.UniformValueConstantFolder
        folder.__init__, folder.run = folding(folder.__init__), folding(folder.run)

    def output_code(self, module: Any) -> None:
        """Each call of a graph brings its range. Timing a kernel takes a buffer as large as L2."""
        create = module.CompiledFxGraph.__init__

        def with_range(compiled: Any, call: Any, graph: Any, *args: Any, **kwargs: Any) -> None:
            less = self._less[_compile_id()]
            size = less, 0, less + self._more[_compile_id()] + self._card.model.l2_cache

            def calling(inputs: Any) -> Any:
                __tracebackhide__ = True
                doubts.note_extra("timed", size)
                return call(inputs)

            is_on_a_gpu = call and "cuda" in graph.device_types
            create(compiled, calling if is_on_a_gpu else call, graph, *args, **kwargs)

        module.CompiledFxGraph.__init__ = with_range


def install(card: SimulatedCard) -> None:
    """Patches each module if and when it is imported."""
    inductor = _Inductor(card)
    packages = {"cache_dir_utils": "runtime.", "pad_mm": "fx_passes.", "joint_graph": "fx_passes."}
    for name in (each for each in dir(_Inductor) if not each.startswith("_")):
        patch_on_import(f"torch._inductor.{packages.get(name, '')}{name}", getattr(inductor, name))
