"""The stand-ins for cuDNN, cuFFT, cuSOLVER and cuSPARSE, under PyTorch's own ops."""

import pytest

pytestmark = pytest.mark.torch_cuda


def test_ops_of_the_libraries(run_inner):
    run_inner("libraries", "--devmem-gpu-memory=4GiB").assert_named_outcomes()
