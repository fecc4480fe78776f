"""A result keeps what a failure says, so that every report can show it."""

KiB = 1024

SOURCE = """
    kept = []

    @pytest.fixture
    def data():
        return np.empty(3000, "u1")

    @pytest.mark.max_peak(3500, include_setup=True)
    @pytest.mark.max_leak(0)
    def test_windows(data, devmem):
        np.empty(1, "u1")
        with devmem.measure("first"):
            kept.append(np.empty(1000, "u1"))
        with devmem.max_peak(10, label="second"):
            np.empty(2, "u1")

    def test_scaling(devmem):
        devmem.assert_no_growth(lambda: np.empty(5), repeats=1)
        devmem.assert_scaling(lambda n: np.empty(n * n, "u1"), sizes=[10, 100])

    @pytest.mark.max_peak("1 GiB")
    def test_doubt():
        int(cp.ones(256, "f4")[0])
    """


def test_budgets_point_to_their_windows_and_keep_their_explanation(run):
    tests = run(SOURCE, "--devmem-json=report.json", cupy=True).report()
    test = tests["test_windows"]
    budgets = {(budget["kind"], budget["limit"]): budget for budget in test["budgets"]}
    first, second, whole = test["windows"]
    assert (first["spans"], second["spans"]) == ({"CPU:0": [2, 3]}, {"CPU:0": [3, 5]})
    peak, leak, block = budgets["max_peak", 3500], budgets["max_leak", 0], budgets["max_peak", 10]
    assert (peak["window_index"], block["window_index"], "window_index" in leak) == (2, 1, False)
    assert peak["value"] == whole["devices"]["CPU:0"]["peak"] == 4002
    (site,) = leak["leaked"]
    assert (site["bytes"], site["arrays"][0]["holder"]) == (1000, "module global test_it.kept")
    assert not {"leaked", "advice", "text", "bounds", "causes"} & block.keys()

    test = tests["test_scaling"]
    held, broken = test["budgets"]
    labels = [test["windows"][budget["window_index"]]["label"] for budget in (held, broken)]
    assert (labels, "text" in held) == (["assert_no_growth", "n=100"], False)
    assert broken["text"].startswith("CPU:0 peak grows as n^2.00, against at most n")

    assert tests["test_doubt"]["budgets"][0]["bounds"] == [KiB, None]
