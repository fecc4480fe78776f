"""The documentation's code runs, and says what the documentation says it does."""

import re
import sys
from pathlib import Path

import pytest

from pytest_devmem.compute.start import can_emulate
from pytest_devmem.model.cards import CARDS
from pytest_devmem.plugin.options import OPTIONS

ROOT = Path(__file__).parent.parent
README = ROOT / "README.md"
PAGES = [
    README,
    ROOT / "CONTRIBUTING.md",
    ROOT / "CHANGELOG.md",
    *sorted((ROOT / "docs").glob("*.md")),
]
NEEDS_EMULATOR = pytest.mark.skipif(not can_emulate(), reason="needs the extra `emulate`")


def blocks(page, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [code for kind, code in found if kind == language]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if p != README and blocks(p, "python")], ids=lambda p: p.name
)
def test_the_code_runs(run, pytester, page):
    codes = blocks(page, "python")
    for number, code in enumerate(codes):
        name = f"test_{number}" if "def test_" in code else "conftest"
        (pytester.path / f"{name}.py").write_text(code)
    if not any("def test_" in code for code in codes):
        pytester.makepyfile("def test_it(devmem): pass")
    result = run(None, "-Werror::pytest_devmem.DevmemWarning", cupy=True)
    assert result.ret == 0
    assert set(result.outcomes.values()) <= {"passed", "xfailed"}


@pytest.mark.skipif(sys.version_info < (3, 11), reason="the output marks columns")
@pytest.mark.parametrize(
    ("page", "name", "flags"),
    [
        pytest.param("README.md", "test_norm", ["--devmem-emulate"], marks=NEEDS_EMULATOR),
        ("docs/reports.md", "test_whiten", ["--devmem-advise"]),
    ],
)
def test_the_output_is_as_shown(run, pytester, page, name, flags):
    (pytester.path / f"{name}.py").write_text(blocks(ROOT / page, "python")[0])
    out = run(None, "--runxfail", *flags, cupy=True).out
    assert blocks(ROOT / page, "")[0] in re.sub(r"\nE {3}(?:pytest_devmem\S+ )?", "\n", out)


def test_every_option_and_card_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    flags = [f"--devmem-{option.name.replace('_', '-')}" for option in OPTIONS]
    assert [name for name in (*flags, *CARDS) if f"`{name}" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text())
    targets = [(page.parent / (path or page.name), anchor) for path, anchor in links]
    assert [path for path, _ in targets if not path.exists()] == []
    assert [(path, at) for path, at in targets if at and at not in anchors(path)] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_paths_that_contributors_are_sent_to_exist():
    text = (ROOT / "CONTRIBUTING.md").read_text()
    paths = re.findall(r"`((?:pytest_devmem|tests|tools|benchmarks|docs)/[\w./-]*)", text)
    assert len(paths) > 10
    assert [path for path in paths if not (ROOT / path).exists()] == []
