"""What the emulator needs to know of one of PyTorch's ops, from its schema and its name."""

import re
from collections.abc import Callable, Sequence
from typing import Any, final

import torch

from pytest_devmem.compute.torch.stand_ins import STAND_INS

_CPU_KEYS = """
    CPU SparseCPU SparseCsrCPU NestedTensorCPU CompositeExplicitAutograd
    CompositeExplicitAutogradNonFunctional""".split()
# These write their first argument, and do not read it.
_OVERWRITES = re.compile(
    r"(copy|fill|zero|_foreach_zero|_foreach_copy|uniform|normal|bernoulli|random|exponential"
    r"|cauchy|geometric|log_normal)_"
)
# A card adds these up in float32. The CPU may not, or is slow in half precision.
_ACCUMULATES = re.compile(
    r"(add|b|badd|addb)?mm|(add)?mv|v?dot|.*(conv|norm|loss|softmax|attention|rnn|cell|pool"
    r"|upsample|grid_sampler|embedding_bag|cumsum|dist).*"
)
# Beside those that work item by item, these check any index that they are given. Another kernel
# might follow a placeholder out of its memory.
_CHECKED = re.compile(
    r"copy_|fill_|zero_|cat|sum|mean|a?(max|min)|all|any|arg(max|min)|cumsum|topk|sort|nonzero|arange"
    r"|index|index_select|_index_put_impl_|gather|scatter_?|masked_fill_|where|_?(log_)?softmax"
)
# Their schemas do not say that they update the running statistics when `training` is true.
_BATCH_NORMS = ("native_batch_norm", "cudnn_batch_norm")
_STATISTICS, _TRAINING = ("running_mean", "running_var"), 5


@final
class Op:
    """One overload of an op.

    Attributes:
        name: Its name with no overload, and with no namespace if that is `aten`.
        on_cpu: The function that computes it. None if there is none.
        names: Those of its arguments.
        tensors: The positions of the arguments that are one tensor each.
        outs: The arguments that only receive results.
        overwritten: Those, and any other that it writes and does not read.
        ignored: The arguments that `on_cpu` has no use for.
        fresh: The positions of its results that are not its own arguments.
    """

    def __init__(self, full_name: str) -> None:
        qualified, _, overload = full_name.partition(".")
        self.name, self.full_name = qualified.removeprefix("aten::"), full_name
        schema = torch._C._get_schema(qualified, overload)
        arguments = schema.arguments
        self.names = [each.name for each in arguments]
        types = (str(each.type) for each in arguments)
        self.tensors = [i for i, kind in enumerate(types) if kind in ("Tensor", "Optional[Tensor]")]
        self._written = {each.name for each in arguments if each.is_write}
        self.outs = {each.name for each in arguments if each.is_out}
        self.overwritten = self.outs | ({"self"} if _OVERWRITES.fullmatch(self.name) else set())
        self.may_change_inputs = bool(self.outs or self._written - self.overwritten)
        self.may_change_inputs |= self.name in _BATCH_NORMS
        self.fresh = [i for i, each in enumerate(schema.returns) if each.alias_info is None]
        self.result_count = len(schema.returns)
        self.widens = bool(_ACCUMULATES.fullmatch(self.name))

        by_cpu, _, tags = torch._C._get_operation_overload(qualified, overload)
        self.is_random = torch.Tag.nondeterministic_seeded in tags
        self.takes_placeholders = torch.Tag.pointwise in tags or bool(_CHECKED.fullmatch(self.name))
        stand_in = STAND_INS.get(self.name + (f".{overload}" if overload else ""))
        self.has_stand_in = stand_in is not None
        self.ignored = stand_in.ignored if stand_in else ()
        has_kernel = (
            torch._C._dispatch_has_kernel_for_dispatch_key(full_name, k) for k in _CPU_KEYS
        )
        # With no generator of ours, the CPU's kernel would use up the host's random numbers.
        usable = any(has_kernel) and not (self.is_random and "generator" not in self.names)
        self.on_cpu: Callable[..., Any] | None = (
            stand_in.function if stand_in else by_cpu if usable else None
        )

    def written(self, args: Sequence[Any]) -> set[str]:
        """The names of the arguments that a call may change."""
        if self.name in _BATCH_NORMS and args[_TRAINING]:
            return {*self._written, *_STATISTICS}
        if self.on_cpu is None and not self.full_name.startswith("aten::"):
            return set(self.names)  # An extension's schema is often only inferred.
        return self._written
