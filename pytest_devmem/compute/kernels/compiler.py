"""Compiles PTX to object code for this CPU, with LLVM."""

import functools
import hashlib
import os
import threading
from pathlib import Path
from typing import NamedTuple

import llvmlite
from llvmlite import binding as llvm

from pytest_devmem.compute.ptx.analysis import Analysis
from pytest_devmem.compute.ptx.interface import ModuleInfo, summarize
from pytest_devmem.compute.ptx.translate import translate

_X86_64_V3 = ("avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")

# Held around each use of LLVM. A fork waits for it, so that the child gets LLVM in a sound state.
llvm_lock = threading.RLock()
os.register_at_fork(
    before=llvm_lock.acquire, after_in_parent=llvm_lock.release, after_in_child=llvm_lock.release
)


class Compiled(NamedTuple):
    """A module's object code, and its description."""

    code: bytes
    info: ModuleInfo


def compile_ptx(ptx: str, *, aliased: bool = False) -> Compiled:
    """Compile a module. With `aliased`, its kernels may be given one array as several arguments.

    Raises:
        PtxSyntaxError: The text is not valid PTX.
        UnsupportedPtx: It uses something that is not served, which the message names.
    """
    analysis = Analysis(ptx, aliased=aliased)
    info = summarize(analysis)
    return Compiled(_object_code(translate(analysis)), info)


@functools.cache
def compiler_key() -> str:
    """Return a text that changes with whatever the object code depends on, besides the PTX."""
    digest = hashlib.sha256()
    here = Path(__file__)
    for path in [here, *sorted((here.parent.parent / "ptx").rglob("*.py"))]:
        digest.update(path.read_bytes())
    return f"{llvmlite.__version__} {llvm.get_process_triple()} {_cpu()} {digest.hexdigest()}"


def _cpu() -> str:
    """Name a family of CPUs, and not this model, so that CI machines can share one cache."""
    if not llvm.get_process_triple().startswith("x86_64"):
        return "generic"
    features = llvm.get_host_cpu_features()
    return "x86-64-v3" if all(features.get(name) for name in _X86_64_V3) else "x86-64"


@functools.cache
def target_machine() -> llvm.TargetMachine:
    """Return LLVM's code generator for this CPU."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(cpu=_cpu(), opt=1, reloc="pic", codemodel="small")


def _object_code(ir: str) -> bytes:
    # A context keeps every constant that it has seen, so each module gets its own.
    with llvm_lock, llvm.create_context() as context, llvm.parse_assembly(ir, context) as module:
        machine = target_machine()
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        # NVRTC has optimized the code already. These passes only tidy up after the translation.
        with llvm.create_new_module_pass_manager() as passes:
            passes.add_sroa_pass()
            passes.add_simplify_cfg_pass()
            with llvm.create_pass_builder(
                machine, llvm.create_pipeline_tuning_options()
            ) as builder:
                passes.run(module, builder)
        code: bytes = machine.emit_object(module)
        return code
