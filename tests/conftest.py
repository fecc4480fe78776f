import ast
import collections
import gc
import json
import os
import re
import shutil
import textwrap
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import HealthCheck, settings

from pytest_devmem import Devmem
from pytest_devmem.backends.torch import builds
from pytest_devmem.card.start import start_dry_run
from pytest_devmem.compute.cache import FOLDER_VARIABLE, default_folder
from pytest_devmem.compute.start import can_emulate
from pytest_devmem.measure import scope
from pytest_devmem.measure.backend import Settings
from pytest_devmem.measure.registry import registry
from pytest_devmem.processes import exchange

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")
# The processes that these tests start choose their own mode, and must not inherit our card.
os.environ[exchange.VARIABLE] = ""
VISIBLE_GPUS = os.environ.get("CUDA_VISIBLE_DEVICES")
KERNEL_CACHE = default_folder()  # found now, since pytester gives each test another home folder
SAYS = re.compile(r"# says: (.*)")

HEADER = "import numpy as np\nimport pytest\nMiB, GiB = 2**20, 2**30\n"


def pytest_runtest_setup(item):
    if item.get_closest_marker("torch_cuda") and (reason := builds.why_not_traced()):
        pytest.skip(f"needs PyTorch's CUDA build: {reason}")


@pytest.fixture
def dm():
    """The API without the plugin around it."""
    return Devmem()


@pytest.fixture(autouse=True)
def outside_blocks():
    """The scope of code outside any block. In a script it would last, and so would its reads."""
    fresh = scope.Scope()
    scope.enter(fresh)
    yield fresh
    scope.leave(fresh)
    registry.configure(Settings())


@pytest.fixture(scope="session", autouse=True)
def simulated_cards():
    """A dry run lasts for the life of a process, so it starts before the first test of all.

    Tests of any other mode start a process of their own.
    """
    start_dry_run(gpus=2)


@pytest.fixture(scope="session")
def cp():
    """The real CuPy wheel, on two simulated GPUs."""
    import cupy

    return cupy


@pytest.fixture
def torch():
    """The real wheel, on this process's two simulated GPUs."""
    import torch

    return torch


@pytest.fixture(params=["bfc", "native"])
def allocator(request, cp):
    registry.configure(Settings(bfc=request.param == "bfc"))
    return request.param


@pytest.fixture
def no_collections():
    """Collecting an earlier test's pool calls cudaFree, which would invalidate a capture."""
    gc.disable()
    yield
    gc.enable()


@dataclass
class Run:
    ret: int
    out: str
    outcomes: dict
    messages: dict
    folder: object

    def report(self, name="report.json"):
        from pytest_devmem import load_report

        tests = load_report(self.folder / name)["tests"]
        return {test["nodeid"].split("::", 1)[-1]: test for test in tests}

    def baseline(self):
        """The entries of the one environment, by the test's name."""
        stored = json.loads((self.folder / "devmem-baseline.json").read_text())
        (only,) = stored["environments"].values()
        return {key.split("::")[1]: entry for key, entry in only.items()}

    def assert_named_outcomes(self):
        """Each inner test's name says how it must end, such as test_passed_equal.

        One that must fail or skip also says why, in a comment such as `# says: exceeds max_peak`. Its
        message must hold that text, or one of them if the function has several such comments.
        """
        wanted = {
            name: name.split("test_")[-1].split("_")[0].split("[")[0] for name in self.outcomes
        }
        assert self.outcomes, self.out
        wrong = [name for name in wanted if self.outcomes[name] != wanted[name]]
        listed = (f"{name} {self.outcomes[name]}: {self.messages[name]}" for name in wrong)
        assert not wrong, "\n".join([*listed, self.out])
        reasons = self._reasons()
        for name in (
            name for name, outcome in wanted.items() if outcome not in ("passed", "xfailed")
        ):
            # A message may quote the line that has the comment.
            message, expected = SAYS.sub("", self.messages[name]), reasons[name.split("[")[0]]
            assert any(text in message for text in expected), f"{name}: {expected}: {message}"

    def _reasons(self):
        reasons = collections.defaultdict(list)
        for path in self.folder.rglob("test_*.py"):
            source = path.read_text()
            for node in ast.walk(ast.parse(source)):
                if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
                    lines = source.splitlines()[node.lineno - 1 : node.end_lineno]
                    reasons[node.name] += SAYS.findall("\n".join(lines))
        return reasons


@pytest.fixture
def run(pytester, monkeypatch):
    """Runs pytest in a new process, with this plugin and only the others that are asked for."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")

    def run(source=None, *args, cupy=False):
        if source is not None:
            imports = HEADER + "import cupy as cp\n" * cupy
            (pytester.path / "test_it.py").write_text(imports + textwrap.dedent(source))
        xml = pytester.path / "junit.xml"
        xml.unlink(missing_ok=True)
        flags = ["-p", "devmem", f"--junitxml={xml}", *["--devmem-dry-run"] * cupy]
        result = pytester.runpytest_subprocess(*flags, *args, timeout=300)
        out = "\n".join(result.outlines + result.errlines)
        assert "INTERNALERROR" not in out
        outcomes, messages = {}, {}
        for case in ElementTree.parse(xml).iter("testcase") if xml.exists() else ():
            ends = [child for child in case if child.tag in ("failure", "error", "skipped")]
            name = case.get("name")
            outcomes[name] = (
                {"failure": "failed"}.get(ends[0].tag, ends[0].tag) if ends else "passed"
            )
            if ends and ends[0].get("type") == "pytest.xfail":
                outcomes[name] = "xfailed"
            messages[name] = ends[0].get("message") if ends else ""
        return Run(result.ret, out, outcomes, messages, pytester.path)

    return run


@pytest.fixture
def refused(pytester, monkeypatch):
    """Runs pytest in this process with options that it must refuse, and gives its message."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def refused(*args):
        result = pytester.runpytest_inprocess("-p", "devmem", *args)
        assert result.ret == pytest.ExitCode.USAGE_ERROR, result.outlines
        return "\n".join(result.errlines)

    return refused


@pytest.fixture
def emulate(run, monkeypatch):
    """As `run`, under --devmem-emulate and with CuPy imported as `cp`."""
    if not can_emulate():
        pytest.skip("needs the extra `emulate`")
    monkeypatch.setenv(FOLDER_VARIABLE, str(KERNEL_CACHE))

    def emulate(source, *args):
        if isinstance(source, Path):
            return run(source.read_text(), "--devmem-emulate", *args)
        return run("import cupy as cp\n" + textwrap.dedent(source), "--devmem-emulate", *args)

    return emulate


@pytest.fixture
def run_inner(run, pytester, request):
    """Runs a file of the test's `inner/` folder in a dry run of its own."""

    def run_inner(name, *args, mode="--devmem-dry-run"):
        shutil.copy(request.path.parent / "inner" / f"{name}.py", pytester.path / "test_it.py")
        return run(None, mode, *args)

    return run_inner


@pytest.fixture
def real_gpu(run, monkeypatch):
    """Shows the card to `run`. In a rehearsal of `tools/gpu-visit`, the emulator stands in."""
    from pytest_devmem.measure.driver import real_gpus

    if os.environ.get("DEVMEM_REHEARSAL"):
        monkeypatch.setenv("PYTEST_ADDOPTS", "--devmem-emulate --devmem-gpu=h100")
        return
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    if VISIBLE_GPUS is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", VISIBLE_GPUS)
    if not real_gpus():
        pytest.skip("needs a GPU")
