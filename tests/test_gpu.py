import re
from pathlib import Path

import pytest

FILE = Path(__file__).parent / "gpu" / "on_hardware.py"
NAMES = re.findall(r"^def (test_\w+)", FILE.read_text(), re.MULTILINE)


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_on_hardware(real_gpu, run, name):
    result = run(FILE.read_text(), "-k", name)
    assert result.ret == 0, result.out
    if set(result.outcomes.values()) == {"skipped"}:
        pytest.skip(next(iter(result.messages.values())))


def test_those_tests_run_up_to_their_first_read(run):
    """So that they have not gone stale by the time a card is at hand."""
    needs_a_card = "device_times or outside or pytorch or threads"
    result = run(FILE.read_text(), "-k", f"not ({needs_a_card})", "--devmem-gpu=t4", cupy=True)
    assert list(result.outcomes.values()) == ["skipped"] * 3
    assert all("were read" in message for message in result.messages.values())
