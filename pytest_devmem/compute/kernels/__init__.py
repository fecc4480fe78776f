"""Runs PTX on the CPU.

`compiler` turns a module of PTX into object code, which can be stored. `module` loads that code
and launches its kernels, by way of the native launcher in `_native/emulation/`. Nothing here knows
of CuPy or of the simulated card: a device address is simply an address in this process.
"""
