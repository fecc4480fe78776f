"""Follows a measured program into its Python children.

`parent` publishes the windows that are open, and `child` opens the same ones in each child. They
meet in the folder that `exchange` describes. `calls` sees processes start and end.
"""
