"""NVIDIA's libraries under --devmem-emulate. The tests themselves are in the folder `inner`."""

from pathlib import Path

import pytest

INNER = Path(__file__).with_name("inner")
# A warning from NumPy or SciPy inside a stand-in would be one that no card gives.
STRICT = ("-W", "error")
SMALL = "--devmem-emulate-limit=1MiB"


@pytest.mark.parametrize("name", ["dense", "transforms", "sparse", "primitives", "draws"])
def test_values(emulate, name):
    emulate(INNER / f"{name}.py", *STRICT).assert_named_outcomes()


def test_calls_that_are_left_out_unsimulated_or_wrong(emulate):
    result = emulate(INNER / "not_computed.py", SMALL, "--showlocals", "--full-trace")
    result.assert_named_outcomes()
    for name, text in {
        "failed_a_bad_operand[null]": "cublas.ddot: a pointer is null",
        "failed_a_bad_operand[unmapped]": "cublas.ddot: 0x1000 is not an address in device memory",
        "failed_a_bad_operand[host]": "is not an address in device memory",
        "failed_a_bad_operand[too_long]": "B past its allocation",
        "failed_a_bad_operand[negative]": "cublas.ddot: the size -1 is negative",
        "failed_a_bad_operand[beyond_any_address]": "no memory holds the shape",
    }.items():
        assert text in result.messages[f"test_{name}"]


def test_figures_are_those_of_a_dry_run(emulate, run):
    """That holds for the host too, since a stand-in's scratch is not charged to the test."""
    source = (INNER / "figures.py").read_text()
    dry = run(source, "--devmem-dry-run", "--devmem-json=dry.json")
    emulated = emulate(INNER / "figures.py", "--devmem-json=emulated.json")
    dry.assert_named_outcomes()
    emulated.assert_named_outcomes()

    def figures(report):
        return {name: test["devices"] for name, test in report.items()}

    assert figures(emulated.report("emulated.json")) == figures(dry.report("dry.json"))
