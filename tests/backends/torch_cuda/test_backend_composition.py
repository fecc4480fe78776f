"""What a peak is made of: in a failure, and in each report."""

import base64
import json
import re
import zlib

import pytest

pytestmark = pytest.mark.torch_cuda


def test_the_parts_of_a_peak(run_inner, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:1")
    reports = ["--devmem-json=report.json", "--devmem-markdown=r.md", "--devmem-html=r.html"]
    result = run_inner("composition", "--devmem-report", *reports)
    result.assert_named_outcomes()

    message = result.messages["test_failed_training"]
    assert re.search(r"the peak is made of:\n +24\.0 MiB +35% +optimiser state\n", message)
    assert re.search(r"4\.00 MiB +99% +workspace\n", result.messages["test_failed_product"])
    assert re.search(r"68\.0 MiB  GPU:0  \S+training\n +optimiser state 24\.0 MiB, ", result.out)

    usage = result.report()["test_failed_training"]["devices"]["GPU:0"]
    assert usage["composition"]["gradients"] == 12 * 2**20
    assert sum(usage["composition"].values()) == usage["peak"]
    assert "composition" not in result.report()["test_passed_nothing_to_tell"]["devices"]["GPU:0"]

    table = (result.folder / "r.md").read_text().split("### What they are made of\n\n")[1]
    rows = [[cell.strip() for cell in line.split("|")] for line in table.splitlines()]
    row = next(row for row in rows if "training" in row[1])
    assert dict(zip(rows[0], row, strict=True))["Optimiser state"] == "24.0 MiB"

    page = (result.folder / "r.html").read_text()
    (batch,) = re.findall(r'class="batch" type="text/plain">(.*?)</script>', page)
    tests = json.loads(zlib.decompress(base64.b64decode(batch)))["tests"]
    training = tests[[*result.report()].index("test_failed_training")]
    assert training["devices"]["GPU:0"]["composition"][0] == ["optimiser state", 24 * 2**20]
