"""Runs other projects' test suites plain, reported and profiled. The outcomes must be the same.

It needs PyWavelets, opt_einsum, hypothesis, and meson for NumPy's memory-policy tests.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

SUITES = {
    "pywt": ["pywt"],
    "opt_einsum": ["opt_einsum"],
    "numpy": [f"numpy._core.tests.test_{name}" for name in ("multiarray", "ufunc", "mem_policy")],
}
# --devmem-advise keeps a profiler session open around each test.
MODES = {"reported": ["--devmem-report"], "profiled": ["--devmem-report", "--devmem-advise"]}


def outcomes(modules, flags):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "pytest", "--junitxml=out.xml", "-m", "not slow", *flags]
        environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONHASHSEED": "0"}
        command += ["-q", "--pyargs", *modules]
        subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=False)
        cases = ElementTree.parse(Path(folder, "out.xml")).iter("testcase")
        return {
            (case.get("classname"), case.get("name")): [
                c.tag for c in case if c.tag != "properties"
            ]
            for case in cases
        }


def main(names):
    different = 0
    for name in names:
        plain = outcomes(SUITES[name], [])
        for mode, flags in MODES.items():
            ours = outcomes(SUITES[name], ["-p", "devmem", *flags])
            changed = sorted(test for test in plain | ours if plain.get(test) != ours.get(test))
            print(f"{name}, {mode}: {len(plain):,} tests, {len(changed)} differ", flush=True)
            for test in changed[:20]:
                print(f"  {'::'.join(test)}: {plain.get(test)} -> {ours.get(test)}")
            different += len(changed) + (not plain)
    return bool(different)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or SUITES))
