"""One suite gives the same verdicts and figures in every report, and its page works in a browser.

The tables below follow from the sizes in `inner/suite.py`. No report is checked against another.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from html import unescape
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode
from xml.etree import ElementTree

import pytest
from msgspec.structs import replace

from pytest_devmem import load_report, reports
from pytest_devmem.model.results import BaselineRun, Report
from pytest_devmem.model.sizes import format_size
from pytest_devmem.reports import html, json_report, terminal
from pytest_devmem.reports.page.details import BATCH
from pytest_devmem.reports.page.rows import readable

INNER = Path(__file__).with_name("inner")
VERSION_1 = Path(__file__).parents[1] / "data" / "version-1"
KiB, MiB, GiB = 2**10, 2**20, 2**30
CPU, GPU = "CPU:0", "GPU:0"
NON_LATIN, SCRIPT = r"id[\u6e2c\u8a66 \xe9]", "id[</script><script>window.hacked=1</script>]"


class Budget(NamedTuple):
    test: str
    name: str
    device: str
    status: str
    value: int
    limit: int | None
    excess: str = ""
    at_least: int | None = None

    @property
    def kind(self):
        return self.name.split()[0]

    @property
    def figure(self):
        return ("~" if self.test in ("undecided", "over_by_at_least") else "") + self.show(
            self.value
        )

    def show(self, amount):
        return f"{amount:,}" if self.kind == "max_allocations" else format_size(amount)


# fmt: off
BUDGETS = [Budget(*row) for row in [
    ("held", "max_peak", CPU, "held", 3 * MiB, 4 * MiB),
    ("over", "max_peak", GPU, "exceeded", 3 * MiB, 2 * MiB, "over by 1.00 MiB"),
    ("zero", "max_peak", CPU, "exceeded", MiB, 0, "over by 1.00 MiB"),
    ("floor", "max_peak", CPU, "exceeded", 1536 * KiB, 4 * MiB, "under at_least by 512 KiB", 2 * MiB),
    ("floor_alone", "max_peak", CPU, "exceeded", 512 * KiB, None, "under at_least by 1.50 MiB", 2 * MiB),
    ("leak", "max_leak", CPU, "exceeded", 3 * MiB, MiB, "over by 2.00 MiB"),
    ("leak", "max_peak", CPU, "held", 11 * MiB, GiB),
    ("allocations", "max_allocations", CPU, "exceeded", 1200, 1000, "over by 200"),
    ("transfer", "max_transfer", GPU, "exceeded", 2 * MiB, MiB, "over by 1.00 MiB"),
    ("op", "max_peak (add) (sum)", GPU, "exceeded", 4 * MiB, MiB, "over by 3.00 MiB"),
    ("block", "max_peak (load)", CPU, "exceeded", 3 * MiB, 2 * MiB, "over by 1.00 MiB"),
    ("block", "max_peak (load)", CPU, "held", MiB, 2 * MiB),
    ("block", "max_peak", CPU, "held", 19 * MiB, GiB),
    ("setup", "max_peak (setup and call)", CPU, "exceeded", 5 * MiB, 2 * MiB, "over by 3.00 MiB"),
    ("caught", "max_peak (try)", CPU, "exceeded", 2 * MiB, MiB, "over by 1.00 MiB"),
    ("xfail", "max_peak", CPU, "exceeded", 5 * MiB, MiB, "over by 4.00 MiB"),
    ("two_gpus", "max_peak", "GPU:1", "exceeded", 2 * MiB, MiB, "over by 1.00 MiB"),
    ("two_gpus", "max_peak", GPU, "held", 6 * MiB, 8 * MiB),
    ("no_growth", "no_growth (assert_no_growth)", CPU, "exceeded", 2 * MiB, 0, "over by 2.00 MiB"),
    ("scaling", "scaling (n=2)", CPU, "exceeded", 4 * MiB, 2 * MiB, "over by 2.00 MiB"),
    ("undecided", "max_peak", GPU, "undecided", 132 * MiB, 140 * MiB),
    ("over_by_at_least", "max_peak", GPU, "exceeded", 132 * MiB, 100 * MiB, "over by ~32.0 MiB, and by at least 28.0 MiB"),
    ("unmeasured", "max_peak", CPU, "unmeasured", 512 * KiB, MiB),
    ("own_failure", "max_peak", CPU, "held", MiB, 4 * MiB),
]]
# fmt: on
NEW = """allocations block floor floor_alone leak no_growth op over over_by_at_least own_failure
    renamed[new] scaling setup transfer two_gpus zero""".split()  # The first run failed them.
SAME = "advice caught held many_lines undecided within_tolerance xfail".split()
STATUSES = (
    {"grew": "grew", "unmeasured": "unmeasured", "lost": "lost", "further": "undecided"}
    | {"improved": "improved"}
    | dict.fromkeys(NEW, "new")
    | dict.fromkeys([*SAME, NON_LATIN, SCRIPT], "same")
)
OUTCOMES = (
    dict.fromkeys(STATUSES, "passed")
    | dict.fromkeys([*NEW, "grew", "unmeasured"], "failed")
    | {"renamed[new]": "passed", "undecided": "skipped", "lost": "skipped"}
    | {"xfail": "xfailed", "error": "error"}
)
BUDGET_COUNTS = "16 exceeded, 1 unmeasured, 1 undecided, 6 held"
BASELINE_COUNTS = "1 grew, 1 unmeasured, 1 lost, 1 undecided, 1 improved, 16 new, 9 same, 1 gone"


def short(nodeid):
    return nodeid.split("test_it.py::")[-1].removeprefix("test_")


def place(text):
    """The one line of the suite that holds `text`."""
    lines = (INNER / "suite.py").read_text().splitlines()
    (number,) = [number for number, line in enumerate(lines, 1) if text in line]
    return f"test_it.py:{number}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds every report of the suite's second run, and its output as `terminal.txt`."""
    folder = tmp_path_factory.mktemp("suite")
    shutil.copy(INNER / "suite.py", folder / "test_it.py")
    shutil.copy(INNER / "hiding.py", folder / "conftest.py")

    def run(*flags, **variables):
        command = [sys.executable, "-m", "pytest", "-pdevmem", "--devmem-dry-run", *flags]
        variables |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COLUMNS": "120"}
        done = subprocess.run(
            [*command, "--devmem-gpus=2"],
            cwd=folder,
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == 1, done.stdout + done.stderr
        return done.stdout

    run("--devmem-save", "--tb=no")
    files = ["--devmem-json=r.json", "--devmem-html=r.html", "--devmem-markdown=r.md"]
    flags = ["--devmem-compare", "--devmem-advise", "--devmem-report", "--junitxml=r.xml"]
    (folder / "terminal.txt").write_text(run(*flags, *files, "-v", "--tb=line", LATER="1"))
    return folder


def check_json(folder):
    report = load_report(folder / "r.json")
    tests = {short(test["nodeid"]): test for test in report["tests"]}
    assert {name: test["outcome"] for name, test in tests.items()} == OUTCOMES
    assert {n: t["baseline"]["status"] for n, t in tests.items() if "baseline" in t} == STATUSES
    assert report["baseline"]["gone"] == ["test_it.py::test_renamed[gone]"]
    assert Counter(
        (name, b["kind"], b["device"], "unmeasured" if "unmeasured" in b else b["verdict"], b["value"], b["limit"], b.get("at_least"))
        for name, test in tests.items()
        for b in test["budgets"]
        if b["kind"] != "baseline"
    ) == Counter((b.test, b.kind, b.device, b.status, b.value, b.limit, b.at_least) for b in BUDGETS)  # fmt: skip
    reasons = {
        name: tests[name].get("reason") for name in ("own_failure", "xfail", "error", "held")
    }
    assert [*reasons.values()] == [
        "ValueError: <b>its own</b>",
        "it is known",
        "fixture 'no_such_fixture' not found",
        None,
    ]
    (site,) = tests["over"]["devices"][GPU]["sites"]
    assert [
        (stack["bytes"], [(f"{f['file']}:{f['line']}", f["function"]) for f in stack["frames"]])
        for stack in site["stacks"]
    ] == [
        (size, [(place("return cp.empty("), "gpu"), (place(caller), "test_over")])
        for size, caller in ((2 * MiB, "second = gpu(2)"), (MiB, "first = gpu(1)"))
    ]


def check_terminal(folder):
    out = (folder / "terminal.txt").read_text()
    table = out.split(" devmem report ")[1].split(" devmem baseline ")[0]
    notes = {}
    for name, lines in re.findall(r"^test_it.py::test_(\S+).*\n((?: .*\n)*)", table, re.MULTILINE):
        notes[name] = notes.get(name, "") + lines
    for b in BUDGETS:
        figure = "?" if b.status == "unmeasured" else b.figure
        limit = "" if b.limit is None else b.show(b.limit)
        ending = ", ".join(filter(None, [limit or b.show(b.at_least), b.status, b.excess]))
        line = rf"^    {re.escape(f'{b.name}: {figure}')} .*{re.escape(ending)}$"
        assert re.search(line, notes[b.test], re.MULTILINE), (b, notes[b.test])
    assert f"\n{BASELINE_COUNTS}\n" in out
    listed = re.findall(r"^(\w+): test_it.py::test_(\S+)", out, re.MULTILINE)
    changed = {name: status for name, status in STATUSES.items() if status != "same"}
    assert {name: status for status, name in listed} == changed | {"renamed[gone]": "gone"}

    # Without -v, a budget that did not hold is marked in its row, or has a line of its own.
    brief = terminal.report_lines(json_report.read_report(folder / "r.json").tests, 120)
    rows = [" ".join(line.split()) for line in brief]
    assert "max_leak: 3.00 MiB of 1.00 MiB, exceeded, over by 2.00 MiB" in rows
    assert f"setup and call 5.00 MiB 2.00 MiB 250%! 4.00 MiB 2 {place('return np.empty(4')}" in rows


def check_junit(folder):
    found, statuses = [], {}
    for case in ElementTree.parse(folder / "r.xml").iter("testcase"):
        for item in case.iter("property"):
            name, value = item.get("name").split(".")[1:], item.get("value")
            if name == ["baseline"]:
                statuses[short(case.get("name"))] = value
            elif len(name) == 3 and name[1] != "baseline":
                if name[2] == "limit":
                    found.append({"of": (short(case.get("name")), name[1], name[0])})
                found[-1][name[2]] = value
    assert statuses == STATUSES
    assert Counter(
        (*b["of"], "unmeasured" if "unmeasured" in b else b["verdict"], b.get("value"), b["limit"])
        for b in found
    ) == Counter(
        (b.test, b.kind, b.device, b.status, None if b.status == "unmeasured" else str(b.value), str(b.limit))
        for b in BUDGETS
    )  # fmt: skip


def check_markdown(folder):
    text = unescape((folder / "r.md").read_text())
    assert f"**Budgets:** {BUDGET_COUNTS}\n" in text
    assert f"**Against the baseline:** {BASELINE_COUNTS}\n" in text

    def table(title):
        lines = text.split(f"### {title}\n\n")[1].split("\n\n")[0].splitlines()[2:]
        return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]

    rows = {short(row[1]): row for row in table("Budgets that did not hold")}
    broken = {b.test: b for b in BUDGETS if b.status != "held"}
    assert rows.keys() == broken.keys()
    for name, (status, _, budget, figure, limit, excess, _) in rows.items():
        b = broken[name]
        assert (status.split(",")[0], budget, excess) == (
            b.status,
            f"{b.device} {b.name}",
            b.excess,
        )
        assert figure == ("?" if b.status == "unmeasured" else b.figure)
        assert limit.endswith(b.show(b.at_least if b.limit is None else b.limit))
    assert [rows[name][-1] for name in ("block", "setup", "leak")] == [
        *map(place, ("np.empty(mib * MiB", "return np.empty(4", "KEPT.append(np.empty(3"))
    ]
    changed = {name: status for name, status in STATUSES.items() if status != "same"}
    assert {short(row[1]): row[0] for row in table("Changes")} == changed | {
        "renamed[gone]": "gone"
    }


@pytest.mark.parametrize("check", [check_json, check_terminal, check_junit, check_markdown])
def test_a_report(folder, check):
    check(folder)


@pytest.fixture(scope="module")
def tab():
    api = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or pytest.skip("needs chromium on PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium).new_page()


class Page:
    """The page in a browser. Whatever reads it first waits until it has been drawn."""

    def __init__(self, tab):
        self.tab = tab

    def load(self, path):
        self.tab.goto(path.as_uri())

    def open(self, name, file="test_it.py"):
        self.tab.goto(f"{self.tab.url.split('#')[0]}#{urlencode({'test': f'{file}::test_{name}'})}")
        self.tab.wait_for_function("id => drawn.id === id", arg=f"{file}::test_{name}")

    def each(self, selector, expression):
        script = f"""async selector => {{
            while (document.getElementById("detail").ariaBusy !== "false") await new Promise(requestAnimationFrame);
            return [...document.querySelectorAll(selector)].map(node => {expression});
        }}"""
        return self.tab.evaluate(script, selector)

    def texts(self, selector):
        return self.each(selector, "node.innerText.replace(/\\s+/g, ' ').trim()")

    def text(self, selector):
        (only,) = self.texts(selector)
        return only

    def press(self, *keys):
        for key in keys:
            self.texts("h1")
            self.tab.keyboard.press(key)


@pytest.fixture
def page(tab, folder):
    errors, requests = [], []
    listeners = {
        "pageerror": lambda error: errors.append(error),
        "request": lambda request: requests.append(request.url),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.set_viewport_size({"width": 1366, "height": 768})
    tab.emulate_media(color_scheme="light")
    page = Page(tab)
    page.load(folder / "r.html")
    yield page
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert (tab.evaluate("window.hacked"), errors) == (None, [])
    assert all(url.startswith("file:") and ".html" in url for url in requests)


def test_the_page_has_every_verdict(page):
    groups = [page.texts(f"[data-tag^={key}]") for key in ("outcome", "budget", "baseline")]
    assert set(groups[0]) == {f"{n} {word}" for word, n in Counter(OUTCOMES.values()).items()}
    assert [", ".join(group) for group in groups[1:]] == [BUDGET_COUNTS, BASELINE_COUNTS]
    rows = page.each(".test", "[node.test.id, node.classList[1], node.innerText]")
    red = {b.test for b in BUDGETS if b.status == "exceeded"} | {"grew", "unmeasured"}
    names = [short(nodeid) for nodeid, _, _ in rows]
    assert set(names[:16]) == red - {"caught", "xfail"}
    assert names[16:20] == ["own_failure", "error", "xfail", "caught"]
    assert [tone for _, tone, _ in rows[:23]] == ["bad"] * 20 + ["unsure"] * 3
    row_of = {name: text for name, (_, _, text) in zip(names, rows, strict=True)}

    parts = "['.name', '.device', '.pill', '.excess', '.against', '.exactly']"
    for name, outcome in OUTCOMES.items():
        page.open(name)
        assert page.text(".heading .pill") == outcome
        cards = page.each(".budget", f"{parts}.map(s => node.querySelector(s)?.innerText ?? '')")
        expected = [b for b in BUDGETS if b.test == name]
        assert [card[:4] for card in cards] == [
            [b.name, b.device, b.status, b.excess] for b in expected
        ]
        for b, (*_, against, exactly) in zip(expected, cards, strict=True):
            assert against.startswith("?" if b.status == "unmeasured" else b.figure)
            assert f"{b.at_least or b.limit:,}" in exactly
            assert b.excess in row_of[name]
        assert page.texts(".baseline .pill")[:1] == ([STATUSES[name]] if name in STATUSES else [])
    page.open("renamed[gone]")
    assert page.text(".baseline .pill") == "gone"


def test_the_page_blames_the_right_lines(page):
    page.open("block")
    assert page.texts(".at-peak .place") == [place("np.empty(mib * MiB")]
    assert page.texts(".at-peak .site b") == ["3.00 MiB"]
    page.tab.click("#window-call")
    assert page.texts(".at-peak .site b") == ["16.0 MiB", "3.00 MiB"]
    page.open("setup")
    assert page.texts(".at-peak .place")[0] == place("return np.empty(4")
    page.open("leak")
    assert page.texts(".budget .place") == [place("KEPT.append(np.empty(3")]
    assert "held by module global test_it.KEPT" in page.text(".budget .site")
    page.open("transfer")
    assert "2.00 MiB 100% test_it.py:" in page.text(".budget .site")
    assert "1 transfer" in page.text(".budget .site")
    page.open("op")
    assert re.match(r"4.00 MiB 100% test_it.py:\d+ 1 call .*\+", page.text(".budget .site"))
    page.open("two_gpus")
    assert page.text(".tabs [aria-pressed=true]") == "GPU:1 2.00 MiB"

    page.open("grew")
    assert page.texts(".change .place") == [place("growing = "), "empty"]
    assert page.texts(".change .excess") == ["+1.00 MiB, +20.0%", "+1.00 MiB", "+1.00 MiB"]
    page.open("within_tolerance")
    assert "+1000 B, +0.1%, which does not count" in page.text(".change")
    assert page.texts("#detail .bad, [aria-current] .bad") == []

    page.open("advice")
    assert page.texts(".tabs b") == [GPU, CPU]
    assert "lowers the peak to 8.00 MiB" in page.text(".advice")
    page.tab.click("[id='device-CPU:0']")
    assert "lowers the peak" not in page.text("#detail")
    page.open("held")
    assert re.fullmatch(r"ADVICE ON THE CALL'S PEAK No advice \w.+", page.text(".advice"))

    # Twelve lines hold 20 KiB, 19 KiB and so on. The result keeps eight of those that stay.
    page.open("many_lines")
    assert len(page.texts(".at-peak .site")) == 8
    page.tab.get_by_role("button", name="and 4 more lines").click()
    assert page.texts(".at-peak .site b") == [format_size(n * KiB) for n in range(20, 8, -1)]
    assert page.texts(".retained .place")[0] == "generated.py:1"
    assert f"and {12 + 11 + 10 + 9}.0 KiB at lines that" in page.text(".retained")


def test_the_chart_and_the_flame_graph(page):
    page.open("block")
    page.tab.wait_for_selector(".band")
    # The block that broke its budget is drawn by itself, with its limit.
    assert page.texts(".key span") == ["peak 3.00 MiB", "max_peak 2.00 MiB"]
    assert page.texts(".legend li") == [f"{place('np.empty(mib * MiB')} 3.00 MiB"]
    assert page.texts(".windows button")[:3] == ["The test's call", "load, 2 of 2", "load, 1 of 2"]
    page.tab.click("#window-call")
    page.tab.wait_for_selector(".block")
    assert page.each(".tick", "node.textContent")[:5] == "0,4 MiB,8 MiB,12 MiB,16 MiB".split(",")
    assert page.texts(".legend li") == [
        f"{place('outside = ')} 16.0 MiB",
        f"{place('np.empty(mib * MiB')} 3.00 MiB",
    ]
    # Of five events, each block has an allocation and a free. The first is the array outside them.
    marks = page.each(".block", "[node.className, node.style.left, node.style.width]")
    assert marks == [["block bad", "60%", "40%"], ["block good", "20%", "40%"]]
    readout = ".timeline .readout"
    assert page.text(readout).startswith("19.0 MiB at the peak, event 4 of 5 Allocated by empty")
    page.tab.focus(".plot")
    page.press("ArrowLeft")
    freed = f"16.0 MiB live, event 3 of 5 Freed what empty had allocated at {place('np.empty(mib * MiB')}"
    assert page.text(readout).startswith(freed)
    page.tab.hover(".plot", position={"x": 70, "y": 100})
    assert f"event 1 of 5 Allocated by empty at {place('outside = ')}" in page.text(readout)

    page.open("over")
    assert page.texts(".tabs button") == ["GPU:0 3.00 MiB", "CPU:0 16.0 KiB"]
    site, larger, smaller = map(place, ("return cp.empty(", "second = gpu(2)", "first = gpu(1)"))
    share = "Math.round(3 * node.offsetWidth / node.closest('.flame').offsetWidth)"
    assert page.each(".flame button", f"[node.ariaLabel, {share}]") == [
        ["Live at the peak, 3.00 MiB", 3],
        *([f"{line}, 2.00 MiB", 2] for line in (larger, site)),
        *([f"{line}, 1.00 MiB", 1] for line in (smaller, site)),
    ]
    page.tab.focus(".flame [tabindex='0']")
    page.press("ArrowDown", "ArrowRight", "Enter")
    assert page.each(".flame button", share) == [3, 3, 3]
    assert f"33% of the peak {smaller} in test_over" in page.text(".at-peak .readout")


def test_every_report_has_the_same_next_steps(page, folder):
    tests = {short(test.nodeid): test for test in json_report.read_report(folder / "r.json").tests}
    texts = [(folder / name).read_text() for name in ("r.md", "r.xml", "terminal.txt")]
    texts = [" ".join(unescape(text).split()) for text in texts]
    for name, words in {
        "over": "raise the limit",
        "undecided": "--devmem-trust-estimates",
        "unmeasured": "remove that cause",
        "grew": "--devmem-save",
        "lost": "--devmem-save",
    }.items():
        found = tests[name].baseline if name in ("grew", "lost") else tests[name].budgets[0]
        assert words in found.next_step
        assert all(found.next_step in text for text in texts)
        page.open(name)
        assert f"Next: {found.next_step}" in page.texts(".next")


def test_the_chart_names_the_line_that_rose(page, run):
    source = """
        def test_it():
            x = np.ones(512)
            table = np.empty(100 * MiB, "u1")
            for _ in range(100):
                x = x * 2
    """
    page.load(run(source, "--devmem-html=page.html").folder / "page.html")
    page.tab.wait_for_selector(".band")
    page.tab.focus(".plot")
    page.press("Home")
    while "100 MiB" not in (readout := page.text(".timeline .readout")):
        page.press("ArrowRight")
    assert re.search(r"It rose most by empty at test_it.py:\d+ table = ", readout)


def test_a_red_run_opens_in_red(page, run):
    assert re.fullmatch(
        r"The run failed with status 1\. It began .* \d+ tests failed", page.text("#run.bad")
    )
    source = "def test_it(): np.empty(9)"
    page.load(run(source, "--devmem-save", "--devmem-html=green.html").folder / "green.html")
    assert page.text("#run.good").startswith("The run passed.")
    skipped = f"pytest.importorskip('absent')\n{source}"
    page.load(run(skipped, "--devmem-strict-compare", "--devmem-html=r.html").folder / "r.html")
    assert "guards were lost, of 1 test: its file was skipped: could not" in page.text("#run.bad")
    assert "--devmem-prune" in page.text(".next")


def test_a_long_list(page, folder, tmp_path):
    report = json_report.read_report(folder / "r.json")
    test = next(test for test in report.tests if short(test.nodeid) == "grew")
    many = tuple(replace(test, nodeid=f"a.py::test_it[{n}]") for n in range(150))
    reports.write(html, tmp_path / "long.html", replace(report, tests=many, baseline=None))
    page.load(tmp_path / "long.html")
    page.press("ArrowDown")
    assert page.texts("[aria-current] .name") == ["test_it[1]"]
    page.press("End")
    assert page.texts("[aria-current] .name") == ["test_it[149]"]
    page.open("it[120]", "a.py")
    assert page.texts("[aria-current] .name") == ["test_it[120]"]
    page.tab.click("#more")
    assert page.texts(":focus .name") == ["test_it[100]"]
    page.tab.fill("#filter", "grew [5")
    page.tab.select_option("#sort", "name")
    assert page.texts(".test .name")[:2] == ["test_it[5]", "test_it[50]"]
    page.tab.locator(".test").nth(1).click()
    assert "sort=name" in page.each("#detail h2 a", "node.href")[0]
    page.tab.go_back()
    page.tab.wait_for_function("drawn.id === ''")
    assert page.text("#detail h2") == "test_it[5] failed"


def test_layers_and_reserved_memory(page, folder, tmp_path):
    report = json_report.read_report(folder / "r.json")
    test = next(test for test in report.tests if short(test.nodeid) == "over")
    modules = {"layers.*.mlp": {"parameters": 2 * MiB}, "head": {"gradients": MiB}}
    usage = replace(test.devices[GPU], modules=modules, reserved=8 * MiB)
    tests = (replace(test, devices={GPU: usage}),)
    reports.write(html, tmp_path / "layers.html", replace(report, tests=tests, baseline=None))
    page.load(tmp_path / "layers.html")
    assert "Reserved 8.00 MiB" in page.text(".figures")
    assert page.each(".layers .flame button", "node.ariaLabel") == [
        "All layers, 3.00 MiB",
        *(f"{name}, 2.00 MiB" for name in ("layers", "*", "mlp", "parameters")),
        *(f"{name}, 1.00 MiB" for name in ("head", "gradients")),
    ]


def test_links_keys_and_themes(page):
    page.press("/", "S", "c", "r")
    assert page.texts(".test .name") == [f"test_{SCRIPT}"]
    assert "<img src=x" in page.text("#detail")
    page.tab.fill("#filter", "測試")
    assert page.texts(".test .name") == ["test_id[測試 é]"]
    page.tab.fill("#filter", "over")
    page.tab.click("[data-tag='budget:exceeded']")
    page.tab.select_option("#sort", "name")
    page.press("/", "ArrowDown", "ArrowDown", "ArrowUp", "Enter")
    page.tab.click("[id='device-CPU:0']")
    background = "getComputedStyle(document.body).backgroundColor"
    light = page.tab.evaluate(background)
    page.tab.click("#theme")

    page.tab.reload()
    assert page.texts(".test .name") == ["test_over", "test_over_by_at_least"]
    assert page.text("#detail h2") == "test_over failed"
    assert page.text(".tabs [aria-pressed=true]") == "CPU:0 16.0 KiB"
    assert page.tab.evaluate(background) != light
    page.tab.emulate_media(color_scheme="dark")
    page.open("no_such_test")
    assert page.tab.evaluate(background) != light
    assert "This report has no test test_it.py::test_no_such_test" in page.text("#detail")


@pytest.mark.parametrize("width", [360, 1000])
def test_a_narrow_screen(page, width):
    page.tab.set_viewport_size({"width": width, "height": 700})
    fits = "document.documentElement.scrollWidth <= innerWidth"
    assert page.tab.evaluate(fits)
    heights = sorted(page.each(".test .name", "node.offsetHeight"))
    assert heights[-3] == heights[0]  # Only the longest two names may need a second line.
    row = page.tab.locator(".test", has_text="test_leak")
    row.click()
    assert page.text("#detail h2") == "test_leak failed"
    assert 0 <= page.tab.locator("#detail h2").bounding_box()["y"] < 100
    assert page.tab.evaluate(fits)
    page.tab.click("#back")
    row.wait_for()
    assert page.texts(":focus .name") == ["test_leak"]


def test_sizes_round_as_in_the_terminal(page):
    # Eighths, quarters and halves of a unit are the ties, at two decimals, at one and at none.
    near = [n * 128 for n in range(8, 1000)] + [n * 512 for n in range(200, 2050)] + [10235, 102349]
    sizes = [0, 1023, *((n << shift) + d for n in near for shift in (0, 30) for d in (-1, 0))]
    assert page.tab.evaluate("text => JSON.parse(text).map(size).join()", json.dumps(sizes)) == (
        ",".join(map(format_size, sizes))
    )


def test_other_reports_as_pages(page, folder, tmp_path):
    def load(name, report):
        reports.write(html, tmp_path / f"{name}.html", report)
        page.load(tmp_path / f"{name}.html")

    for stored in ("3a9bb09/report.json", "c0b42b2/grown.json"):
        old = json_report.read_report(VERSION_1 / stored)
        load(Path(stored).stem, old)
        for test in old.tests:
            file, name = test.nodeid.split("::test_")
            page.open(name, file)
            assert len(page.texts(".budget")) == sum(b.kind != "baseline" for b in test.budgets)
            usage = test.devices[test.judged[0]]
            assert page.texts(".at-peak .place") == [site.place for site in usage.sites[:8]]
            assert page.text(".key .peak").endswith(format_size(usage.peak))
            assert len(page.texts(".advice p")) == len(test.advice)

    report = json_report.read_report(folder / "r.json")
    new = next(test for test in report.tests if short(test.nodeid) == "over")
    budget = replace(new.budgets[0], causes=("A <i>cycle</i> held it.",))
    new = replace(new, budgets=(budget,), diagnosis="out of memory:\n  2 GiB")
    many = tuple(replace(new, nodeid=f"a.py::test_{n}", reason=str(n)) for n in range(BATCH + 1))
    load("many", Report(report.environment, many, BaselineRun(True, lost=("b.py::test_it",))))
    assert page.text("#notices").startswith("Nothing was compared: no test that ran")
    assert page.text("#shown") == f"100 of {BATCH + 2} shown"
    for n in (BATCH - 1, BATCH):
        page.open(n, "a.py")
        assert page.text(".reason") == str(n)
    assert page.texts("#verdicts pre") == ["out of memory: 2 GiB", "A <i>cycle</i> held it."]
    page.open("it", "b.py")
    assert (
        page.text(".baseline li") == "lost its file was skipped, or its list of parameters is empty"
    )

    load("empty", Report({}, ()))
    assert page.text("#shown") == "No test was measured."


@pytest.mark.parametrize(
    ("nodeid", "shown"),
    [
        (r"t[\u6e2c-\U0001f600-\xe9]", "t[測-😀-é]"),
        (r"t[C:\\u6e2c]", None),  # The parameter itself has a backslash.
        (r"t[\x1b\u202e\ud800\U00ffffff]", None),  # None of these can be printed.
        (r"\u6e2c.py::t", None),  # pytest escapes only parameters.
    ],
)
def test_escapes_in_ids(nodeid, shown):
    assert readable(nodeid) == (shown or nodeid)
