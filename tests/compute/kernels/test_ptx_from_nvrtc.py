"""The engine on what the real compiler writes, which relies on more than PTX's manual says."""

from pathlib import Path


def test_kernels_in_cuda_give_the_right_values(emulate):
    emulate(Path(__file__).with_name("cuda_kernels.py")).assert_named_outcomes()
