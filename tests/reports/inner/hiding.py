"""A backend that cannot see the host's memory in a test that sets HIDDEN."""

import os

import pytest_devmem


class Hiding(pytest_devmem.Backend):
    module = "os"

    def start(self):
        pass

    def watch(self):
        def report():
            reason = os.environ.get("HIDDEN")
            return [pytest_devmem.Unseen("CPU:0", reason)] if reason else []

        return report


def pytest_devmem_backends():
    return [Hiding()]
