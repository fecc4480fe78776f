"""Flags and their ini twins."""

import pytest


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("pytest.ini", "[pytest]\ndevmem_report = true\ndevmem_max_peak = 1 KiB\n"),
        ("pytest.ini", '[pytest]\r\ndevmem_report =  Yes \r\ndevmem_max_peak = "1 kib"\r\n'),
        ("setup.cfg", "[tool:pytest]\ndevmem_report = 'ON'\ndevmem_max_peak = 1,024\n"),
        (
            "pyproject.toml",
            "[tool.pytest.ini_options]\ndevmem_report = true\ndevmem_max_peak = 1024",
        ),
        pytest.param(
            "pyproject.toml",
            "[tool.pytest]\ndevmem_report = true\ndevmem_max_peak = 1_024\ndevmem_debug = ['nan']",
            marks=pytest.mark.skipif(pytest.version_tuple < (9,), reason="native TOML is new"),
        ),
    ],
)
def test_ini_twins_work_and_the_command_line_wins(run, pytester, file, text):
    (pytester.path / file).write_bytes(text.encode())
    result = run("def test_it(): np.empty(1025, 'u1')")
    assert "(1,025 > 1,024 B)" in result.messages["test_it"]
    assert "devmem report" in result.out
    result = run(None, "--no-devmem-report", "--devmem-max-peak=none")
    assert (result.ret, "devmem report" in result.out) == (0, False)


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("-odevmem_report=maybe", "devmem_report: 'maybe' is neither true nor false"),
        ("--devmem-max-peak=1,5GiB", "write '1.5GiB'"),
        ("-odevmem_tolerance=0.05", "devmem_tolerance: 0.05 has no unit: write '5%'"),
        ("--devmem-max-peak=1.5", "as in '1.5 GiB'"),
        ("--devmem-gpus=0", "from 1 to 63"),
        ("--devmem-gpu=voodoo", "choose from h100"),
        ("--devmem-allocator=best", "bfc or native"),
        ("--devmem-json=test_it.py/report.json", "cannot write"),
        ("--devmem-html=.", "is a folder"),
        ("--devmem-profile=test_it.py", "cannot write"),
        ("--devmem-compare", "record one with --devmem-save"),
    ],
)
def test_a_bad_option_is_refused_before_the_tests_run(refused, pytester, flag, cause):
    pytester.makepyfile(test_it="def test_it(): pass")
    assert cause in refused(flag)


def test_each_worker_gets_one_of_the_visible_gpus(run, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3, GPU-ab12")
    source = """
        import os
        def test_passed_it(worker_id):
            assert os.environ["CUDA_VISIBLE_DEVICES"] == {"gw0": "3", "gw1": "GPU-ab12"}[worker_id]
    """
    result = run(source, "-pxdist", "-n2", "--dist=each", "--devmem-spread-gpus")
    assert "2 passed" in result.out


def test_debug_allocators(run):
    source = """
        import ctypes
        def poke(array, offset): ctypes.memset(array.ctypes.data + offset, 0, 1)
        KEPT = []

        def test_failed_overrun(): poke(np.empty(10, "u1"), 10)  # says: memory was overwritten after
        def test_failed_underrun():  # says: memory was overwritten before
            KEPT.append(np.zeros(10, "u1"))
            poke(KEPT[0], -1)

        @pytest.mark.max_peak(8000, at_least=8000)
        def test_passed_same_peak_alignment_and_zeros():
            x = np.zeros(1000)
            assert x.ctypes.data % 16 == 0 and not x.tobytes().strip(b"\\0")

        @pytest.mark.devmem_debug("nan", "guard")
        def test_passed_nan():
            assert all(np.isnan(np.empty(9, dtype)).all() for dtype in "efdD")
            x = np.arange(3.0)
            x.resize(5000, refcheck=False)
            assert x[:4].tolist() == [0, 1, 2, 0]
            small = np.ones(8)
            address = small.ctypes.data
            del small
            assert ctypes.string_at(address + 32, 8) == b"\\xff" * 8

        @pytest.mark.devmem_debug("none")
        def test_passed_freed_after_the_guards_are_off(): KEPT.clear()
    """
    result = run(source, "--devmem-debug=guard")
    result.assert_named_outcomes()
    assert (
        "after a block of 10 B allocated at test_it.py:9" in result.messages["test_failed_overrun"]
    )
    assert (
        "before a block of 10 B allocated at test_it.py:11"
        in result.messages["test_failed_underrun"]
    )


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="native TOML is new")
@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("devmem_tolerance = 0.05", "write '5%'"),
        ("devmem_max_peak = true", "devmem_max_peak: "),
        ("devmem_json = true", "devmem_json: True is not a path"),
        ("devmem_report = 2", "devmem_report: '2' is neither true nor false"),
        ("devmem_gpus = 1.5", "devmem_gpus: '1.5' is not a number from 1"),
    ],
)
def test_a_native_toml_value_of_the_wrong_kind_is_refused(refused, pytester, setting, cause):
    pytester.makepyprojecttoml(f"[tool.pytest]\n{setting}")
    assert cause in refused()
