"""What users' programs depend on. Add to these lists; never take away."""

import inspect
import json
import pickle
import re

import numpy as np
import pytest

import pytest_devmem
from pytest_devmem.plugin.options import OPTIONS

NAMES = """AddressSpace BFCAllocator Backend BudgetExceeded DeviceProfilerSession Devmem DevmemWarning
Measurement NotSimulated Profile Undecided get_memory_info parse_size reset_memory_stats track_block
External ExternalBlock Location Overwrite Settings Site Unmeasured Unseen Usage"""
FLAGS = """strict report json html profile max_peak device allocator require_gpu advise debug dry_run gpu
gpu_memory gpus trust_estimates save compare baseline tolerance spread_gpus markdown prune strict_compare
emulate emulate_limit skip_frames op_hooks"""
MARKERS = """
max_peak(limit, device=None, *, at_least=None, op=None, include_setup=False)
max_leak(limit, device=None, *, include_setup=False)
max_allocations(limit, device=None, *, at_least=None, include_setup=False)
max_transfer(limit, device=None, *, at_least=None, include_setup=False)
devmem_debug(*modes)
devmem_trust_estimates(trust=True)
devmem_emulate(False)
"""
MEMBERS = {
    "Measurement": """allocations assumptions basis blank device devices doubt judged label leaks on
        peak peak_high peak_low retained sites total unmeasured usages""",
    "Usage": """allocations allocations_low basis curve device ops peak peak_high peak_low retained
        retained_sites sites total transferred transferred_low guesses may_overflow""",
    "Site": "blocks bytes file line parts source",
    "Profile": """advice advice_for buffers floor measurement ops peak plan precision_stats programs
        thinned to_chrome_trace to_op_metrics_db to_step_stats to_xspace total_op_time_ps trace
        total_host_infeed_enq_duration_ps total_host_infeed_enq_start_timestamp_ps_diff
        total_time_ps""",
    "Backend": """address_of cached_blocks clear_caches clock configure devices driver_free gpus
        mark_caches overwrites program_cache_hits reserved source_files start unload_programs watch""",
}
SIGNATURES = """
get_memory_info(device)
reset_memory_stats(device)
parse_size(size)
track_block(size, device='CPU:0', address=0)
DeviceProfilerSession.create(*, devices=None, trace_host=True, device_timing=True, max_events=500000)
DeviceProfilerSession.collect_data(self)
Devmem.measure(self, label=None, *, device=None)
Devmem.max_peak(self, limit, device=None, *, at_least=None, op=None, label=None)
Devmem.max_leak(self, limit, device=None, *, label=None)
Devmem.max_allocations(self, limit, device=None, *, at_least=None, label=None)
Devmem.max_transfer(self, limit, device=None, *, at_least=None, label=None)
Devmem.assert_no_growth(self, fn, repeats=5, *, device=None)
Devmem.assert_scaling(self, fn, sizes, at_most='n', *, tolerance=0.05, device=None)
Devmem.largest_fit(self, fn, within=None, low=1, high=None, *, device=None)
Devmem.assume_values(self, *values)
Devmem.profile(self, **options)
Devmem.region(self, name)
Devmem.unload_programs(self)
Profile.plan(self, capacity, device=None)
Profile.floor(self, device=None)
Profile.trace(self, device=None)
Profile.to_chrome_trace(self)
Profile.to_xspace(self)
Profile.to_step_stats(self)
Profile.to_op_metrics_db(self)
"""


def test_names_flags_markers_and_hooks(pytestconfig):
    assert set(pytest_devmem.__all__) == {*NAMES.split(), "load_report"}
    assert all(getattr(pytest_devmem, name) for name in NAMES.split())
    assert {option.name for option in OPTIONS} == {*FLAGS.split(), "world_size"}
    markers = {line.partition(": ")[0] for line in pytestconfig.getini("markers")}
    assert markers >= set(MARKERS.strip().splitlines())
    assert pytestconfig.hook.pytest_devmem_measured.spec.argnames == ("item", "measurement")
    assert pytestconfig.hook.pytest_devmem_backends.spec.argnames == ()


@pytest.mark.parametrize("line", SIGNATURES.strip().splitlines())
def test_signatures(line):
    path, expected = re.fullmatch(r"([\w.]+)(.*)", line).groups()
    parameters = inspect.signature(
        eval(path, {}, {n: getattr(pytest_devmem, n) for n in NAMES.split()})
    ).parameters
    bare = [item.replace(annotation=item.empty) for item in parameters.values()]
    assert str(inspect.Signature(bare)) == expected


@pytest.mark.parametrize("name", MEMBERS)
def test_members(dm, name):
    with dm.measure() as window, dm.profile() as session:
        np.ones(3)
    samples = [
        window.result,
        window["cpu"],
        window.sites[0],
        session.result,
        pytest_devmem.Backend(),
    ]
    (sample,) = [each for each in samples if isinstance(each, getattr(pytest_devmem, name))]
    assert [member for member in MEMBERS[name].split() if not hasattr(sample, member)] == []


def test_largest_fit_gives_an_int_with_the_likely_answer(dm):
    fit = dm.largest_fit(lambda n: np.empty(n, "u1"), within=100, device="cpu")
    assert isinstance(fit, int)
    assert (json.dumps(fit), repr(fit), len(range(fit)), fit.likely) == ("100", "100", 100, 100)
    assert pickle.loads(pickle.dumps(fit)).likely == 100
    assert pytest_devmem.Undecided().likely is None
