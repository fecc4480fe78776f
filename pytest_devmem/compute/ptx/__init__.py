"""Reads PTX, NVIDIA's virtual assembly language, and translates it to LLVM IR for the CPU.

Text becomes `tokens`, and `parser` builds the tree of `syntax` from them. `interface` describes
a module to the code that launches its kernels. `translate` produces the IR, with one entry of the
table in `instructions` for each instruction. Nothing in this package needs LLVM itself.
"""
