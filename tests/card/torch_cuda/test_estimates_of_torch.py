"""What a dry run of PyTorch may claim where a model or the free memory decides a size."""

import pytest

pytestmark = pytest.mark.torch_cuda


def test_outcomes_on_a_small_card(run_inner):
    result = run_inner("estimates", "--devmem-gpu-memory=1GiB")
    result.assert_named_outcomes()
    for name in ("full_only_by_the_estimate", "full_under_a_fraction", "a_cached_plan_is_named"):
        assert "the workspace of cuFFT at test_it.py:19" in result.messages[f"test_skipped_{name}"]
