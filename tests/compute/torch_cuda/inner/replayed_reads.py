"""A pytest plugin that lets a dry run go as far as the emulator did, to compare their figures.

On the emulator it stores the bytes of each of PyTorch's downloads in the file that REPLAYED_READS
names. In a dry run, which wraps no kernel, it answers each test's reads with those bytes.
"""

import collections
import ctypes
import gc
import os
import pickle
import random
import sys
from pathlib import Path

import numpy
import pytest

from pytest_devmem.card.copies import Copies
from pytest_devmem.card.torch.reads import TensorReader

FILE = Path(os.environ["REPLAYED_READS"])
downloads = collections.defaultdict(collections.deque)
running = [""]


def recording(copy):
    def record(self, target, source, size, stream, reader):
        status = copy(self, target, source, size, stream, reader)
        if size and self._memory.on_device(source) and not self._memory.on_device(target):
            downloads[running[0]].append(ctypes.string_at(target, size))
        return status

    return record


def replay(self, read):
    if not downloads[running[0]]:
        pytest.skip("the emulator did not come this far")
    return downloads[running[0]].popleft()


def pytest_configure(config):
    if config.getoption("devmem_emulate"):
        Copies.copy, Copies.copy_unknown = recording(Copies.copy), recording(Copies.copy_unknown)
        config.add_cleanup(lambda: FILE.write_bytes(pickle.dumps(downloads)))
    else:
        downloads.update(pickle.loads(FILE.read_bytes()))
        TensorReader.answer = replay


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    running[0] = item.nodeid
    random.seed(0)
    numpy.random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    gc.disable()  # The emulator's own objects would set it off at other moments.
    try:
        return (yield)
    finally:
        gc.enable()
