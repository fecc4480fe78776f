"""Prints the rows of docs/evidence.md. Name benchmarks to run only those."""

import shutil
import sys

import emulation
import features
import harness
import native
import overhead
import pytorch
import reports
import stacks
import suites

BENCHMARKS = [
    *(suites.numpy_tests, suites.pandas_tests, suites.pywavelets_tests),
    *(native.native_memory, stacks.stack_time, stacks.stack_memory),
    *(
        overhead.unused,
        overhead.report,
        overhead.small_tests,
        overhead.numpy_empty,
        overhead.cupy_empty,
    ),
    *(overhead.flat, overhead.bfc, overhead.many_tests, overhead.baselines),
    *(reports.page, reports.real_page),
    *(features.dry_run, features.profiler, features.analysis),
    *(pytorch.torch_overhead, pytorch.torch_sizing, pytorch.torch_values),
    *(emulation.speed, emulation.launches, emulation.compilation, emulation.memory),
]

if __name__ == "__main__":
    names = [benchmark.__name__ for benchmark in BENCHMARKS]
    if set(sys.argv[1:]) - set(names):
        sys.exit(f"choose from: {' '.join(names)}")
    print("| Work | Measured | Op hooks off | Target | Beside it |\n|---|--:|--:|--:|---|")
    try:
        for benchmark in BENCHMARKS:
            if benchmark.__name__ in (sys.argv[1:] or names):
                benchmark()
    finally:
        shutil.rmtree(harness.FOLDER)
    sys.exit(bool(harness.misses))
