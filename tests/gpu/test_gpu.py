import re
from pathlib import Path

import pytest

FILE = Path(__file__).parent / "on_hardware.py"
NAMES = re.findall(r"^def (test_\w+)", FILE.read_text(), re.MULTILINE)


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_on_hardware(real_gpu, run, name):
    result = run(FILE.read_text(), "-k", name)
    assert result.ret == 0, result.out
    if set(result.outcomes.values()) == {"skipped"}:
        pytest.skip(next(iter(result.messages.values())))


@pytest.mark.gpu
def test_a_fault_changes_no_tests_end(real_gpu, run):
    source = """
        import cupy as cp

        @pytest.mark.max_peak("1 GiB")
        @pytest.mark.devmem_debug("guard", "nan")
        def test_failed_with_its_own_message():  # says: Failed: its own message
            kept = cp.fft.fft(cp.ones(64))
            wild = cp.RawKernel('extern "C" __global__ void wild(char* x) { *x = 0; }', "wild")
            with pytest.raises(RuntimeError, match="illegal"):
                wild((1,), (1,), (np.int64(8),))
                cp.cuda.runtime.deviceSynchronize()
            pytest.fail("its own message")

        @pytest.mark.max_leak(0)
        @pytest.mark.devmem_debug("guard")
        def test_passed_on_the_host():
            np.ones(9)

        @pytest.mark.max_peak(0, device="GPU:0")
        def test_passed_a_budget_for_the_card():
            pass
    """
    result = run(source, "--devmem-report", "--devmem-profile=out")
    result.assert_named_outcomes()
    assert result.messages["test_failed_with_its_own_message"] == "Failed: its own message"
