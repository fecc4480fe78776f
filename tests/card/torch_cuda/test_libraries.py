"""The stand-ins for cuDNN, cuFFT, cuSOLVER and cuSPARSE, under PyTorch's own ops."""

import pytest

pytestmark = pytest.mark.torch_cuda


def test_ops_of_the_libraries(run_inner):
    result = run_inner("libraries", "--devmem-gpu-memory=4GiB")
    result.assert_named_outcomes()
    assert "magma_chetrf_gpu is not" in result.messages["test_skipped_magma_works_on_the_host"]
    assert "csrgeam2" in result.messages["test_skipped_the_size_of_a_sparse_sum_needs_values"]
    assert (
        "time was read" in result.messages["test_skipped_a_time_after_a_benchmark_is_still_unknown"]
    )
