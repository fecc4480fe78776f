import copy
import json
import pickle
import sys
import threading
import weakref

import numpy as np
import pytest

from pytest_devmem import DeviceProfilerSession
from pytest_devmem.profiler.files import file_stem

MiB = 2**20


@pytest.fixture(params=["numpy", "cupy"])
def xp(request):
    return np if request.param == "numpy" else request.getfixturevalue("cp")


def test_a_session_is_collected_once_and_never_copied():
    session = DeviceProfilerSession.create()
    for duplicate in (copy.copy, copy.deepcopy, pickle.dumps):
        with pytest.raises(TypeError, match="cannot be copied"):
            duplicate(session)
    np.empty(9)
    assert session.collect_data().peak == 72
    with pytest.raises(RuntimeError, match="already"):
        session.collect_data()


@pytest.mark.parametrize("code", ["a @ b", "xp.matmul(a, b)"])
def test_matmul(dm, xp, code):
    m, k, n = 30, 50, 70
    a, b = xp.ones((m, k), "f4"), xp.ones((k, n), "f4")
    with dm.profile() as p:
        result = eval(code, {"a": a, "b": b, "xp": xp})
    op = p.ops["matmul"]
    assert (list(p.ops), op.occurrences, op.flops) == (["matmul"], 1, 2 * m * k * n)
    assert (op.bytes_read, op.bytes_written) == (4 * (m * k + k * n), 4 * m * n)
    assert op.long_name == "matmul(float32[30,50], float32[50,70]) -> float32[30,70]"
    assert (op.category, [d.size for d in op.layout.dimensions]) == ("linalg", [n, m])
    assert op.bytes_allocated >= result.nbytes
    assert (op.time_ps is None) == (op.min_time_ps is None) == (xp is not np)


@pytest.mark.parametrize(
    ("code", "name", "category"),
    [
        ("x + x", "add", "elementwise"),
        ("x /= 2", "divide", "elementwise"),
        ("xp.sqrt(x, out=x)", "sqrt", "elementwise"),
        ("x.sum(axis=0)", "sum", "reduction"),
        ("xp.max(x)", "max", "reduction"),
        ("xp.dot(x, x)", "dot", "linalg"),
        ("xp.linalg.inv(x)", "inv", "linalg"),
        ("xp.fft.fft2(x)", "fft2", "fft"),
        ("xp.sort(x)", "sort", "sort"),
        ("x.astype('f8')", "astype", "copy"),
        ("xp.concatenate([x, x])", "concatenate", "copy"),
        ("x[[1, 2]]", "getitem", "copy"),
        ("x[0] = 1", "setitem", "copy"),
        ("xp.ones(9)", "ones", "creation"),
        ("xp.random.rand(9)", "rand", "creation"),
    ],
)
def test_each_call_is_one_named_op(dm, xp, code, name, category):
    names = {"xp": xp, "x": xp.eye(16, dtype="f4")}
    exec(code, names)
    with dm.profile() as p:
        exec(f"for _ in range(30): {code}", names)  # often enough for Python to specialise it
    assert [(op.name, op.category, op.occurrences) for op in p.ops.values()] == [
        (name, category, 30)
    ]


@pytest.mark.parametrize(
    ("code", "flops"),
    [("np.exp(x)", 8 * 16), ("x.sum(1)", 8 * 16), ("x @ x.T", 2 * 8 * 8 * 16), ("np.sort(x)", 0)],
)
def test_flops_follow_from_the_shapes(dm, code, flops):
    names = {"np": np, "x": np.ones((8, 16))}
    with dm.profile() as p:
        eval(code, names)
    assert [op.flops for op in p.ops.values()] == [flops]


def test_transfers_kernels_fusion_and_graphs(dm, cp):
    raw = cp.RawKernel('extern "C" __global__ void mine(float* x) {}', "mine")
    fused, host = cp.fuse(kernel_name="both")(lambda x: x * x + 1), np.ones(8, "f4")
    with dm.profile() as p:
        x = cp.asarray(host)
        x.get(), raw((1,), (1,), (x,)), fused(x)
        with cp.cuda.Stream() as stream:
            stream.begin_capture()
            cp.exp(x)
            stream.end_capture()
    found = {name: (op.category, op.is_eager, op.occurrences) for name, op in p.ops.items()}
    assert found == {
        **dict.fromkeys(("asarray", "get"), ("transfer", True, 1)),
        "mine": ("kernel", True, 1),
        "both": ("kernel", False, 1),
        "exp": ("elementwise", False, 1),
    }
    assert p.ops["get"].dma_stall_ps is p.total_host_infeed_enq_duration_ps is None


def test_workspace_and_peak_of_a_composite(dm):
    x = np.ones(1000)
    with dm.profile() as p:
        for _ in range(2):
            np.linspace(0, x, 100)
    op = p.ops["linspace"]
    assert op.bytes_allocated - op.workspace_bytes == 2 * 100 * x.nbytes
    assert op.peak_bytes == p.peak


def test_regions_threads_and_self_times(dm):
    x = np.ones(1000, "f4")
    with dm.profile() as p:
        with dm.region("encoder"):
            y = x + x
            for _ in range(2):
                with dm.region("layer"):
                    y * y
        thread = threading.Thread(target=np.exp, args=[x])
        thread.start()
        thread.join()
    encoder, layer = p.ops["encoder"], p.ops["layer"]
    assert (set(encoder.children), set(layer.children)) == ({"add", "layer"}, {"multiply"})
    assert (layer.occurrences, layer.peak_bytes, encoder.peak_bytes) == (2, 4000, 8000)
    assert encoder.time_ps == encoder.self_time_ps + layer.time_ps + p.ops["add"].time_ps
    assert sum(op.self_time_ps for op in p.ops.values()) == p.total_op_time_ps
    assert p.total_op_time_ps == encoder.time_ps + p.ops["exp"].time_ps <= p.total_time_ps
    assert p.precision_stats.compute_32bit_ps > 0 == p.precision_stats.compute_16bit_ps


@pytest.mark.parametrize(
    ("options", "names"),
    [({"trace_host": False}, {"zeros"}), ({"devices": "cpu"}, {"ones"}), ({"devices": [1]}, set())],
)
def test_options_choose_devices(dm, cp, options, names):
    with dm.profile(**options) as p:
        np.ones(9), cp.zeros(9)
    assert set(p.ops) == names


def test_observing_changes_nothing(dm):
    x = np.arange(MiB, dtype="f8")
    with dm.measure() as plain:
        expected = x * 2 + x + x
    with dm.profile() as p:
        result = x * 2 + x + x
        operand = np.ones(9)
        reference = weakref.ref(operand)
        np.sort(operand).sum()
        del operand
        assert reference() is None
    assert np.array_equal(result, expected)
    assert plain.peak < 1.01 * x.nbytes  # NumPy went on reusing its temporary
    assert p.peak - plain.peak < 1000


def test_all_is_restored_after_an_exception(dm):
    with pytest.raises(ValueError, match="broadcast"), dm.profile() as failed, dm.region("r"):
        np.empty(2) + np.empty(3)
    with dm.profile() as p:
        np.empty(1)
    assert (set(failed.ops), list(p.ops), sys.getprofile()) == (
        {"r", "empty", "add"},
        ["empty"],
        None,
    )


def test_an_unhooked_call_is_named_from_its_source(dm):
    with dm.profile() as p:
        np.ndarray(9)
    assert list(p.ops) == ["ndarray" if sys.version_info >= (3, 11) else "other"]


def test_past_the_cap_totals_and_the_peak_stay_exact(dm):
    with dm.profile(max_events=100) as p:
        for n in range(1, 5001):
            np.empty(MiB if n == 3333 else 8, "u1")
    trace = p.to_chrome_trace()
    assert p.thinned
    assert "thinned" in str(trace["otherData"])
    assert len(trace["traceEvents"]) < 250
    assert (p.ops["empty"].occurrences, p.ops["empty"].bytes_allocated) == (5000, MiB + 8 * 4999)
    assert max(e["args"]["bytes"] for e in trace["traceEvents"] if e["ph"] == "C") == p.peak == MiB
    with pytest.raises(ValueError, match="max_events"):
        p.plan(1)


def test_a_plan_of_cupys_own_is_a_program(dm, cp):
    from cupyx.scipy.fft import fft

    x = cp.ones((3, 65), "c8")
    with dm.profile() as p:
        fft(x)
    assert [item.name for item in p.programs if item.kind == "fft_plan"] == ["Plan1d[3, 65]"]
    assert p.ops["fft"].flops == int(5 * np.log2(65) * 3 * 65)


def test_programs(dm, cp):
    x = cp.ones(64, "c8")
    raw = cp.RawKernel('extern "C" __global__ void mine() {}', "mine")

    def work():
        with dm.profile() as p:
            x * x, raw((1,), (1,), ()), cp.fft.fft(x), cp.fft.fft(x)
        return p

    work()
    assert (work().programs.count, work().programs.cache_hits) == (0, 2)
    dm.unload_programs()
    p = work()
    assert [(item.kind, item.op) for item in p.programs] == [
        ("kernel", "multiply"),
        ("kernel", "mine"),
        ("fft_plan", "fft"),
    ]
    assert (p.programs.total_size, p.programs.compile_time_ps) == (None, None)
    assert (p.programs.cache_hits, p.ops["mine"].hlo_module_id) == (1, 2)
    assert "3 programs, size unknown, 1 cache hit" in p.programs.summary()


def test_device_events_are_read_only_at_the_end(dm, cp, monkeypatch):
    """The clock is a counter that plays the device. CuPy's ops are the real ones."""
    from pytest_devmem.backends.cupy import CupyBackend

    class Clock:
        now = reads = 0

        def mark(self):
            self.now += 7
            return self.now

        def picoseconds(self, start, end):
            self.reads += 1
            return end - start

    clock, x = Clock(), cp.ones(9)
    x + x, x * x  # Compiling would split a call in two.
    monkeypatch.setattr(CupyBackend, "clock", lambda self: clock)
    with dm.profile() as p:
        x + x, x + x, x * x
        assert clock.reads == 0
    assert (p.ops["add"].time_ps, p.ops["add"].min_time_ps, p.total_op_time_ps) == (14, 7, 21)


def test_any_node_id_gives_a_safe_unique_name():
    ids = ["a.py::t[A]", "a.py::t[a]", "a.py::t[../..]", "a.py::t[/]", "тест" * 200, "\udc80", "-"]
    stems = [file_stem(nodeid).lower() for nodeid in ids]
    assert len(set(stems)) == len(ids)
    assert all(stem.isascii() for stem in stems)
    assert all(len(stem) < 120 and not set(stem) & set("./\\:") for stem in stems)


SOURCE = """
    @pytest.mark.parametrize("xp", [np, cp], ids=["np/..", "cp"])
    def test_it(xp, devmem):
        a = xp.ones((256, 256), "f4")
        with devmem.region("the encoder"):
            [a @ a for _ in range(3)]
        a + a
"""


def test_profile_files_open_as_a_chrome_trace_and_in_xprof(run):
    result = run(SOURCE, "--devmem-profile=out", cupy=True)
    traces = [json.loads(path.read_text()) for path in result.folder.glob("out/*.trace.json")]
    files = list(result.folder.glob("out/*/*/*/*.pb"))
    assert (len(traces), len(files)) == (2, 2)
    for events in (trace["traceEvents"] for trace in traces):
        names = [event["name"] for event in events if event["ph"] == "X"]
        assert names == ["ones", "the encoder", "matmul", "matmul", "matmul", "add"]
        assert max(event["args"]["bytes"] for event in events if event["ph"] == "C") == MiB

    convert = pytest.importorskip("xprof.convert.raw_to_tool_data").xspace_to_tool_data
    for path in files:
        memory, ops = (
            json.loads(convert([str(path)], tool, {"use_saved_result": False})[0])
            for tool in ("memory_profile", "framework_op_stats")
        )
        summaries = (a["profileSummary"] for a in memory["memoryProfilePerAllocator"].values())
        assert max(int(s["peakStats"]["peakBytesInUse"]) for s in summaries) == MiB
        columns = [column["id"] for column in ops[0]["cols"]]
        rows = [dict(zip(columns, (c["v"] for c in r["c"]), strict=True)) for r in ops[0]["rows"]]
        counts = {row["operation"]: row["occurrences"] for row in rows if row["type"] != "IDLE"}
        assert counts == {"ones": 1, "matmul": 3, "add": 1}


def test_xprof_parses_our_database(dm):
    proto = pytest.importorskip("xprof.protobuf.op_metrics_pb2")
    a = np.ones((3, 5), "f4")
    with dm.profile() as p, dm.region("r"):
        a @ np.ones((5, 7), "f4")
    database = proto.OpMetricsDb.FromString(p.to_op_metrics_db())
    (region,) = database.metrics_db
    op = next(child for child in region.children.metrics_db if child.name == "matmul")
    assert (op.flops, op.occurrences, op.is_eager, op.category) == (210, 1, True, "linalg")
    assert [(m.operation_type, m.bytes_accessed) for m in op.memory_accessed_breakdown] == [
        (1, 200),
        (2, 84),
    ]
    assert (op.time_ps, op.provenance) == (p.ops["matmul"].time_ps, p.ops["matmul"].provenance)
    assert database.total_op_time_ps == p.total_op_time_ps == region.time_ps


def test_step_stats_on_the_wire(dm):
    """Read back by field number, with no schema of ours."""
    from google.protobuf import empty_pb2, unknown_fields

    def fields(data):
        found = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(data))
        return {field.field_number: field.data for field in found}

    with dm.profile() as p:
        kept = np.zeros(100)
    device = fields(fields(p.to_step_stats())[1])
    node = fields(device[2])
    assert (device[1], node[1], node[8]) == (b"/device:CPU:0", b"zeros", b"zeros = Creation()")
    assert [fields(node[6])[number] for number in (2, 3, 4)] == [kept.nbytes] * 3
