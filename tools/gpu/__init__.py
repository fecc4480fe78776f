"""The maintainers' visit to a card. `tools/gpu-visit` starts it, and README.md describes it.

`main`, `build`, `gpu_tests` and `steps` run before the build, so they use only Python's library.
"""
