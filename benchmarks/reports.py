"""The size of the HTML page for 20,000 tests, and how soon it can be used."""

import itertools
import shutil
import statistics

from harness import FOLDER, execute, pytest, row, write
from msgspec.structs import replace

from pytest_devmem import reports
from pytest_devmem.reports import html, json_report

TESTS = 20_000
# No two tests have the same sizes. Each has a budget, a block, stacks and a full timeline.
SUITE = f"""
    import numpy as np, pytest

    def scaled(x):
        return x / np.sqrt((x * x).sum())

    def step(x):
        y = scaled(np.concatenate([x, x[::2]]))
        return scaled(np.diff(y)[: len(x)])

    @pytest.mark.parametrize("n", range({TESTS}))
    @pytest.mark.max_peak("1 GiB")
    def test_it(n, devmem):
        x = np.arange(n + 9.0)
        with devmem.max_peak("1 GiB", label="steps"):
            kept = [x := step(x) for _ in range(3)]
        np.stack(kept)
"""
# The page loads, the list is filtered to one test, and that test's chart is drawn.
USE = """async text => {
    const filter = document.getElementById("filter");
    filter.value = text;
    filter.dispatchEvent(new Event("input"));
    const isShown = () => document.querySelector("#detail h2 a")?.title.endsWith(text);
    while (!(isShown() && document.querySelector(".band"))) await new Promise(requestAnimationFrame);
    return performance.now() / 1000;
}"""


def _use(tab, path, nodeid):
    """The time on the clock, and the CPU time, which other work on the machine changes less."""
    devtools = tab.context.new_cdp_session(tab)
    devtools.send("Performance.enable")
    tab.goto(path.as_uri())
    seconds = tab.evaluate(USE, nodeid)
    metrics = {m["name"]: m["value"] for m in devtools.send("Performance.getMetrics")["metrics"]}
    tab.close()
    return seconds, metrics["ProcessTime"]


def _measure(work, path, nodeid):
    from playwright.sync_api import sync_playwright

    row(f"the HTML page of {work}", path.stat().st_size / 1e6, 15, " MB")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        runs = [_use(browser.new_page(), path, nodeid) for _ in range(5)]
    seconds, cpu_seconds = map(statistics.median, zip(*runs, strict=True))
    beside = f"{cpu_seconds:.2f} s of the tab's CPU time"
    row("that page loaded, filtered and showing a test", seconds, 2, " s", beside)


def page():
    execute(pytest(write("test_page.py", SUITE), "-pdevmem", "--devmem-html=page.html"))
    work = f"{TESTS:,} tests with stacks, a block and a full timeline"
    _measure(work, FOLDER / "page.html", f"test_page.py::test_it[{TESTS - 1}]")


def real_page():
    """A real suite's results are repeated. The copies lie too far apart to compress each other."""
    execute(pytest("--pyargs", "pywt", "-pdevmem", "--devmem-json=pywt.json"))
    report = json_report.read_report(FOLDER / "pywt.json")
    copies = zip(range(TESTS), itertools.cycle(report.tests))
    tests = tuple(replace(test, nodeid=f"{number:05}/{test.nodeid}") for number, test in copies)
    reports.write(html, FOLDER / "pywt.html", replace(report, tests=tests))
    last = next(test for test in reversed(tests) if not test.is_idle)
    _measure(f"PyWavelets' tests, repeated to {TESTS:,}", FOLDER / "pywt.html", last.nodeid)
