"""What recording call stacks costs."""

from harness import execute, overhead_row, pytest, row, write

SOURCE = """
    import numpy, pytest, time
    def third(): return numpy.empty(256)
    def second(): return third()
    def first(): return second()
    def nested(depth, work): return nested(depth - 1, work) if depth else work()
    def loop():
        for _ in range({count}):
            {call}
    @pytest.mark.filterwarnings("ignore")
    @pytest.mark.max_peak("1 MiB")
    def test_it():
        start = time.process_time()
        nested({depth}, loop)
        print("RESULT", time.process_time() - start)  # seen only with -s
"""


def budgeted(name, call, count=10**6, depth=0):
    return pytest(write(f"test_{name}.py", SOURCE.format(call=call, count=count, depth=depth)))


def stack_time():
    cases = {
        "10^6 `np.empty(256)` with stacks: the pytest run": budgeted("direct", "numpy.empty(256)"),
        "the same, each through three helpers": budgeted("helpers", "first()"),
        "the same, 200 frames deep": budgeted("deep", "first()", depth=200),
        # Longer, so that the processes' loops overlap whatever their start-up takes.
        "three helpers: the loop alone": [*budgeted("alone", "first()", 3 * 10**6), "-s"],
    }
    for work, tests in cases.items():
        overhead_row(work, tests, 2, 3, flags=())


def stack_memory():
    few, many = (
        execute([*budgeted(f"count_{count}", "first()", count), "-pdevmem"]).resident
        for count in (10**4, 10**7)
    )
    row("resident memory with stacks: 10^7 allocations against 10^4", many / few, 1.02)
