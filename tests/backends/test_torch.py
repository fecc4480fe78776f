import importlib.util

import pytest

from pytest_devmem.measure.backend import External, ExternalBlock
from pytest_devmem.measure.watches import combine
from pytest_devmem.model.locations import Location
from pytest_devmem.model.measurement import Usage

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")


@needs_torch
def test_cpu_tensors(run, monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")  # Idle threads would spin on a busy machine.
    source = """
        import threading, torch
        from torch.utils.checkpoint import checkpoint_sequential
        nn = torch.nn

        def build(kind):
            if kind == "mlp":
                layers = [m for _ in range(8) for m in (nn.Linear(128, 128), nn.GELU())]
                return nn.Sequential(*layers), torch.randn(2048, 128)
            layers = [nn.TransformerEncoderLayer(64, 4, 256, batch_first=True) for _ in range(4)]
            return nn.Sequential(*layers), torch.randn(8, 128, 64)

        def profilers_peak(step):
            with torch.profiler.profile(profile_memory=True) as profile:
                step()
            events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
            return np.cumsum([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]).max()

        @pytest.mark.parametrize("kind", ["mlp", "transformer"])
        def test_passed_against_the_profiler(devmem, kind):
            model, x = build(kind)
            def step(forward=model):
                forward(x).sum().backward()
                model.zero_grad()
            step()
            with devmem.measure() as plain:
                step()
            assert plain.peak == pytest.approx(profilers_peak(step), rel=0.01)
            with devmem.max_peak(0.8 * plain.peak):
                step(lambda x: checkpoint_sequential(model, 4, x, use_reentrant=False))

        def test_passed_shared_memory_counts_once(devmem):
            with devmem.measure(device=torch.device("cpu")) as m:
                a, b = torch.from_numpy(np.empty(1000, "u1")), torch.empty(500, dtype=torch.uint8).numpy()
            assert m.peak == 1500
            assert {part.label for part in m.sites[0].parts} == {"empty uint8[1000]", "empty uint8[500]"}
            assert m.sites[0].file == __file__

        def test_passed_ops(devmem):
            a, b = torch.ones(3, 5), torch.ones(5, 7)
            with devmem.profile() as p:
                a @ b
            op = p.ops["matmul"]
            assert (op.occurrences, op.flops, op.bytes_read, op.bytes_written) == (1, 210, 200, 84)
            assert torch.add in torch.overrides.get_testing_overrides()

        def test_passed_the_compiler_sees_nothing_of_ours(devmem, monkeypatch):
            from torch._dynamo import convert_frame
            seen, original = [], convert_frame.CatchErrorsWrapper.__call__
            def spy(self, frame, *args, **kwargs):
                seen.append(frame.f_code.co_filename)
                return original(self, frame, *args, **kwargs)
            monkeypatch.setattr(convert_frame.CatchErrorsWrapper, "__call__", spy)

            norm = nn.BatchNorm1d(4)
            @torch.compile(backend="eager", fullgraph=True)
            def whole(x):
                norm.running_mean = x.mean(0)
                return x.sin()
            @torch.compile(backend="eager")
            def in_pieces(x):
                return nn.Linear(4, 4).double()(x.double()).sum().item()
            with devmem.measure() as m:
                whole(torch.ones(256, 4)), in_pieces(torch.ones(256, 4))
            assert m.peak > 0 and __file__ in seen
            assert not [file for file in seen if "pytest_devmem" in file]

        @pytest.mark.max_peak(1000)
        def test_failed_thread():  # says: exceeds max_peak
            thread = threading.Thread(target=torch.ones, args=[1000])
            thread.start(), thread.join()

        KEPT = []
        @pytest.mark.max_leak(0)
        def test_failed_leak(): KEPT.append(torch.ones(9))  # says: exceeds max_leak

        @pytest.mark.max_peak("1 GiB", device=torch.device("cuda", 0))
        def test_skipped_no_gpu():  # says: GPU:0
            assert torch.cuda.max_memory_allocated() == 0
    """
    result = run(source)
    result.assert_named_outcomes()
    assert (
        "ones float32[9], held by module global test_it.KEPT" in result.messages["test_failed_leak"]
    )


def test_two_libraries_on_one_gpu_give_a_range():
    block = ExternalBlock(Location("model.py", 3), "torch", 300)
    theirs = External("GPU:0", 300, 300, 1, (block,))
    alone = combine(None, theirs)
    assert (alone.basis, alone.peak_low, alone.peak_high, alone.sites[0].line) == (
        "measured",
        300,
        300,
        3,
    )
    both = combine(Usage("GPU:0", "measured", 500, 500, 500), theirs)
    assert (both.basis, both.peak_low, both.peak_high) == ("estimated", 500, 800)
