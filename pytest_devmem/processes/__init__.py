"""Follows a measured program into its Python children.

`parent` publishes the windows that are open, and `child` opens the same ones in each child. They
meet in the folder that `exchange` describes. `calls` sees processes start and end.
"""

from collections.abc import Callable

from pytest_devmem.processes import child, parent


def follow_children() -> Callable[[], None]:
    """Follows the Python children that start from now on, until the result is called."""
    return parent.lead(child.start_forked)
