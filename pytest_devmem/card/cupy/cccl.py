"""CUB and Thrust. Both are linked into CuPy with a runtime of their own, which sees no GPU."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from pytest_devmem import _native
from pytest_devmem.card.cupy.standins import expect
from pytest_devmem.card.values import Values
from pytest_devmem.card.workspaces import models
from pytest_devmem.card.workspaces.models import Workspace
from pytest_devmem.model.cards import Card


def patch_cub(cub: Any, card: Card, values: Values) -> None:
    """CuPy's code runs as it is. Its size query fails and gives 0, which the model replaces."""

    def wrap(name: str, model: Callable[..., Workspace], written: int | None = None) -> None:
        original = getattr(cub, name)

        def modelled(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if written is not None:
                values.drop_upload(args[written].data.ptr)
            expect(model(*args), request=0)
            try:
                return original(*args, **kwargs)
            finally:
                _native.cancel_workspace()

        setattr(cub, name, modelled)

    def reduce(x: Any, op: int, *_: object) -> Workspace:
        with_index = op in (cub.CUPY_CUB_ARGMIN, cub.CUPY_CUB_ARGMAX)
        return models.cub_reduce(card, x.size, 2 * max(8, x.itemsize) if with_index else x.itemsize)

    def histogram(x: Any, y: Any, _: object) -> Workspace:
        return models.cub_histogram(card, x.size, x.itemsize, y.size)

    wrap("device_reduce", reduce)
    wrap("device_segmented_reduce", lambda *_: models.cub_segmented_reduce())
    wrap("device_scan", lambda x, _: models.cub_scan(x.size, x.itemsize), written=0)
    wrap("device_histogram", histogram, written=1)


def patch_thrust(thrust: Any, alloc: Callable[[int], object], values: Values) -> None:
    """Replaces the sorts with stand-ins that only take their modelled scratch from `alloc`."""

    def scratch(workspace: Workspace, *written: int) -> None:
        for address in written:
            values.drop_upload(address)
        if workspace.estimate:
            expect(workspace)
            alloc(workspace.estimate)

    def sorting(dtype: Any, shape: Sequence[int], value: int) -> Workspace:
        items, key = math.prod(shape), dtype.itemsize
        if len(shape) > 1:  # each key is paired with the number of its row
            return models.thrust_merge_sort(items, 2 * max(8, key), value)
        if dtype.kind == "c" or (dtype.kind in "fV" and key == 2):
            return models.thrust_merge_sort(items, key, value)
        return models.thrust_radix_sort(items, key, value)

    def sort(dtype: Any, data: int, keys: int, shape: Sequence[int], *_: object) -> None:
        scratch(sorting(dtype, shape, 0), data)

    def argsort(
        dtype: Any, indices: int, data: int, keys: int, shape: Sequence[int], *_: object
    ) -> None:
        scratch(sorting(dtype, shape, 8), indices, data)

    def lexsort(dtype: Any, indices: int, keys: int, k: int, n: int, *_: object) -> None:
        scratch(models.thrust_merge_sort(n, 8, 0), indices)

    thrust.sort, thrust.argsort, thrust.lexsort = sort, argsort, lexsort
