"""What a baseline guards, and how a run compares with it."""

import json

import pytest

SUITE = """
    def work(x):
        y = x * 2
        return y.sum()

    def test_work(): work(np.ones(1000))
    def test_random(): np.random.default_rng(0).random(500)
    def test_nothing(): pass
    def test_other(): np.empty(300)
"""


def test_unchanged_code_compares_clean_twenty_times(run):
    saved = run(SUITE, "--devmem-save")
    path = saved.folder / "devmem-baseline.json"
    text, written = path.read_text(), path.stat().st_mtime_ns
    assert text == json.dumps(json.loads(text), indent=1, sort_keys=True) + "\n"
    assert str(saved.folder) not in text
    ways = [["-prandomly", f"--randomly-seed={n}"] for n in range(14)]
    ways += [[f"test_it.py::{name}"] for name in saved.baseline()] + [["-pxdist", "-n2"]] * 2
    for way in ways:
        result = run(None, "--devmem-compare", "--devmem-tolerance=0", *way)
        assert f"\n{len(result.outcomes)} same\n" in result.out
        assert result.ret == 0
    assert (len(ways), path.stat().st_mtime_ns) == (20, written)


@pytest.mark.parametrize("flags", [[], ["-pxdist", "-n2"]])
def test_what_grew_is_new_is_gone_or_improved(run, flags):
    run(SUITE, "--devmem-save", *flags)
    changed = SUITE.replace("        return", "        z = y + 1\n        return")
    changed = "\n\n" + changed.replace("test_nothing", "test_fresh").replace("300", "100")
    result = run(changed, "--devmem-compare", *flags)
    assert [name for name, outcome in result.outcomes.items() if outcome != "passed"] == [
        "test_work"
    ]
    message = result.messages["test_work"]
    assert "sites that grew:\n  +7.82 KiB  test_it.py:9  z = y + 1\n" in message
    assert "y = x * 2" not in message
    assert "KiB  add\n" in message
    for line in (
        "new: test_it.py::test_fresh",
        "gone: test_it.py::test_nothing",
        "improved: test_it.py::test_other",
    ):
        assert line in result.out
    assert run(None, "--devmem-compare", "--devmem-tolerance=1%,9KiB").ret == 0
    assert "test_nothing" not in run(None, "--devmem-prune", *flags).baseline()


@pytest.mark.parametrize(
    ("body", "flags"),
    [
        ("pass", ["-k", "test_work"]),
        ("assert False", ["-x"]),
        ("raise KeyboardInterrupt", []),
        ("import os; os._exit(1)", ["-pxdist", "-n1"]),
    ],
)
def test_a_partial_run_keeps_every_other_entry(run, body, flags):
    before = run(SUITE, "--devmem-save").baseline()
    source = f"def test_work(): np.empty(1)\ndef test_other():\n    np.empty(1)\n    {body}"
    after = run(source, "--devmem-save", *flags).baseline()
    assert after.pop("test_work")["CPU:0"]["peak"] == 8
    assert after == {name: entry for name, entry in before.items() if name != "test_work"}


def test_environments_are_apart(run):
    run("def test_it(): cp.ones(9)", "--devmem-save", cupy=True)
    result = run(None, "--devmem-compare", "--devmem-gpu=t4", cupy=True)
    assert "NOTHING WAS COMPARED" in result.out
    assert "this environment is 'dry run T4, cupy" in result.out
    assert result.ret == 1


ORDINARY = """
    def scale(x):
        return x * 2

    def test_whole(): scale(cp.empty(1024, "f4"))
    def test_read(): assert float(scale(cp.empty(1024, "f4"))[0]) == 2
    def test_solver(): cp.linalg.svd(scale(cp.empty((32, 32), "f4")), compute_uv=False)

    @pytest.mark.devmem_trust_estimates
    def test_trusted():
        print(float(cp.empty(())))
        scale(cp.empty(1024, "f4"))
"""


def test_every_test_is_guarded_as_far_as_it_is_known(run):
    result = run(
        ORDINARY + "    def test_fails(): assert cp.empty(1) is None", "--devmem-save", cupy=True
    )
    saved = {name: entry["GPU:0"] for name, entry in result.baseline().items()}
    assert set(saved) == {"test_whole", "test_read", "test_solver", "test_trusted"}
    assert [saved[f"test_{name}"]["peak"] for name in ("whole", "read", "trusted")] == [8192] * 3
    assert [name for name in saved if "until" in saved[name]] == ["test_read"]
    assert saved["test_solver"]["unmodelled_peak"] < saved["test_solver"]["peak"]
    for line in (
        "guarded: 3 tests whole (1 trusted), 1 up to a read, 1 not at all",
        "not guarded: 1 failed",
        "      1  test_it.py:10  def test_read()",
    ):
        assert line in result.out


def test_a_copy_before_the_read_fails_and_is_named(run):
    run(ORDINARY, "--devmem-save", cupy=True)
    same = run(None, "--devmem-strict-compare", "--devmem-tolerance=0", cupy=True)
    assert (same.ret, "\n4 same\n" in same.out) == (0, True)
    copying = ORDINARY.replace("        return", "        kept = cp.tile(x, 999)\n        return")
    result = run(copying, "--devmem-compare", cupy=True)
    assert set(result.outcomes.values()) == {"failed"}
    for message in result.messages.values():
        assert "sites that grew:\n  +3.90 MiB  test_it.py:7  kept = cp.tile(x, 999)" in message


def test_cupys_random_choice_of_dtypes_does_not_move_a_guard(run):
    source = """
        from cupy import testing
        @pytest.mark.parametrize("turn", range(8))
        @testing.for_all_dtypes_combination(["a", "b"])
        def test_it(turn, a, b): (cp.empty(4096, a), cp.empty(4096, b))[0].get()
    """
    saved = run(source, "--devmem-save", cupy=True).baseline()
    assert run(None, "--devmem-save", cupy=True).baseline() == saved


def test_each_test_pays_for_a_memoized_array_unless_a_fixture_made_it(run):
    source = """
        @cp.memoize(for_each_device=True)
        def table(size): return {"colours": cp.empty(size, "u1")}
        @pytest.fixture(scope="module", autouse=True)
        def warm(): table(512)
        @pytest.mark.parametrize("turn", [1, 2])
        def test_it(turn): table(512), table(1024)
    """
    saved = run(source, "--devmem-save", cupy=True).baseline()
    assert [entry["GPU:0"]["peak"] for entry in saved.values()] == [1024, 1024]


def test_a_new_read_loses_the_guard(run):
    run(ORDINARY, "--devmem-save", cupy=True)
    checking = ORDINARY.replace("        return", "        assert not x.ravel()[0]\n        return")
    result = run(checking, "--devmem-compare", cupy=True)
    assert (result.ret, "improved" in result.out) == (0, False)
    assert (
        "lost: test_it.py::test_whole  the guard covered the whole test, and now ends at test_it.py:7"
        in result.out
    )
    strict = run(None, "--devmem-strict-compare", cupy=True)
    assert [name for name, end in strict.outcomes.items() if end == "passed"] == ["test_trusted"]
    assert (strict.ret, strict.outcomes["test_read"]) == (1, "failed")


def test_falling_back_to_the_host_is_a_regression(run):
    run("def test_it(): cp.empty(10**5)", "--devmem-save", cupy=True)
    result = run("def test_it(): np.empty(10)", "--devmem-compare", cupy=True)
    assert "fallen back to the host" in result.messages["test_it"]
    assert "improved" not in result.out


def test_the_host_is_guarded_beside_the_gpu(run):
    run("def test_it(): cp.empty(1), np.empty(MiB, 'u1')", "--devmem-save", cupy=True)
    result = run(
        "def test_it(): cp.empty(1), np.empty(2 * MiB, 'u1')", "--devmem-compare", cupy=True
    )
    assert "CPU:0 peak grew from 1.00 MiB to 2.00 MiB" in result.messages["test_it"]


@pytest.mark.parametrize("flags", [[], ["-pxdist", "-n2"]])
def test_a_strict_comparison_fails_on_any_gap(run, flags):
    names = ("error_marked", "failed_skips", "failed_xfail_grew", "passed_same")
    run("\n".join(f"def test_{name}(): np.empty(9)" for name in names), "--devmem-save")
    source = """
        @pytest.mark.skip
        def test_error_marked(): np.empty(9)  # says: lost: the test no longer runs
        def test_failed_skips(): pytest.skip("later")  # says: lost: the test has no figure now
        @pytest.mark.xfail
        def test_failed_xfail_grew(): np.empty(99)  # says: grew, in a test that is expected to fail
        def test_failed_new(): np.empty(9)  # says: no entry for this test
        def test_passed_same(): np.empty(9)
        @pytest.mark.skip
        def test_skipped_as_ever(): pass  # says: unconditional skip
    """
    assert run(source, "--devmem-compare", *flags).ret == 0
    run(None, "--devmem-strict-compare", *flags).assert_named_outcomes()


def test_a_module_that_is_now_skipped_loses_its_guards(run, pytester):
    pytester.makepyfile(test_other="def test_other(): pass")
    run("def test_it(): np.empty(9)", "--devmem-save")
    result = run("pytest.importorskip('absent')", "--devmem-strict-compare")
    assert (result.ret, "lost: test_it.py::test_it" in result.out) == (1, True)


@pytest.mark.torch_cuda
def test_pytorch_tests_are_guarded(run):
    source = "import torch\ndef test_it(): float(torch.ones({}, device='cuda').sum())"
    run(source.format(1024), "--devmem-save", cupy=True)
    result = run(source.format(2048), "--devmem-compare", cupy=True)
    assert "GPU:0 peak grew from 4.50 KiB to 8.50 KiB" in result.messages["test_it"]
