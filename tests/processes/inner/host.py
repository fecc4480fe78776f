"""Children that allocate on the host."""

import concurrent.futures
import multiprocessing
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

MiB, KEPT = 2**20, []
TAKE = "bytearray(8 * 2**20)"


def take(mib):
    return np.empty(mib * MiB, "u1").size


def keep(mib):
    KEPT.append(np.empty(mib * MiB, "u1"))


def give(mib):
    return np.zeros(mib * MiB, "u1")


def take_in_a_child(mib):
    subprocess.run([sys.executable, "-c", f"bytearray({mib} * 2**20)"], check=True)


@pytest.fixture(scope="module")
def pool():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        yield pool


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_passed_each_start_method(devmem, method):
    with devmem.measure() as m, multiprocessing.get_context(method).Pool(2) as workers:
        workers.map(take, [8])
    assert m.peak == m["cpu"].peak == 8 * MiB
    assert (m.sites[0].source, m.basis) == ('return np.empty(mib * MiB, "u1").size', "measured")


STARTS = {
    "run": lambda: subprocess.run([sys.executable, "-I", "-c", TAKE]),
    "bare environment": lambda: subprocess.run([sys.executable, "-c", TAKE], env={}),
    "shell": lambda: subprocess.run(f"true; {sys.executable} -c '{TAKE}'; true", shell=True),
    "system": lambda: os.system(f"{sys.executable} -c '{TAKE}'"),
    "posix_spawn": lambda: os.waitpid(
        os.posix_spawn(sys.executable, [sys.executable, "-c", TAKE], {}), 0
    ),
    "exec": lambda: os.spawnve(os.P_WAIT, sys.executable, [sys.executable, "-c", TAKE], {}),
    "preexec": lambda: subprocess.run([sys.executable, "-c", TAKE], preexec_fn=os.setsid),
}


@pytest.mark.parametrize("start", STARTS)
def test_passed_each_way_to_start_one(devmem, start):
    with devmem.max_peak("9 MiB", at_least="8 MiB") as m:
        STARTS[start]()
    assert len(m.children) == 1


@pytest.mark.max_peak("1 MiB")
def test_failed_a_breach_names_the_process(pool):  # says: in child process
    pool.map(take, [8])


@pytest.mark.max_peak("1 MiB")
@pytest.mark.max_leak(0)
def test_passed_a_pool_counts_only_for_what_it_does_now(pool):
    pool.map(take, [1])


@pytest.mark.max_peak("8 MiB")
def test_passed_each_process_is_judged_on_its_own():
    held = np.empty(6 * MiB, "u1")
    with concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as workers:
        assert list(workers.map(take, [6, 6])) == [held.size] * 2


@pytest.mark.max_peak("1 MiB")
def test_failed_a_grandchild(pool):  # says: (python
    pool.map(take_in_a_child, [8])


@pytest.mark.max_peak("1 MiB")
def test_failed_the_child_of_one_that_measures_too():  # says: peak 8.00 MiB exceeds
    start = f"subprocess.run([sys.executable, '-c', {TAKE!r}])"
    code = f"import subprocess, sys, pytest_devmem; pytest_devmem.Devmem(); {start}"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_passed_a_fork_that_runs_a_block_of_its_own(devmem):
    if not (pid := os.fork()):
        with devmem.measure() as m:
            take_in_a_child(8)
        os._exit(m.peak // MiB)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 8


@pytest.mark.max_leak(0)
def test_failed_a_workers_leak(pool):  # says: held by module global
    pool.map(keep, [1])


@pytest.mark.max_leak(0)
def test_passed_a_result_is_no_leak(pool):
    pool.map(give, [1])


def test_failed_growth_in_a_worker(devmem, pool):  # says: grew by 3.00 MiB over 3 calls
    devmem.assert_no_growth(lambda: pool.map(keep, [1]), repeats=3)


def test_failed_scaling_in_a_worker(devmem, pool):  # says: grows as n^2.00
    devmem.assert_scaling(lambda n: pool.map(take, [n * n]), [2, 4], at_most="n")


def test_passed_the_largest_fit_of_a_worker(devmem, pool):
    assert devmem.largest_fit(lambda n: pool.map(take, [n]), within="5 MiB") == 5


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_passed_a_child_that_is_killed(devmem, number):
    code = f"import time; {TAKE}; print(flush=True); time.sleep(60)"
    with devmem.max_peak("9 MiB", at_least="8 MiB"):
        child = subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE)
        child.stdout.readline()
        child.send_signal(number)
        child.communicate()
    assert child.returncode == -number


@pytest.mark.max_peak("1 GiB")
def test_failed_a_crash():  # says: it crashed
    subprocess.run([sys.executable, "-c", "import os; os.abort()"])


def test_failed_a_crash_in_a_pool():  # says: crashed with SIGABRT, and its task is lost
    with multiprocessing.get_context("fork").Pool(1) as workers:
        workers.apply(os.abort)


@pytest.mark.max_peak("1 GiB")
def test_failed_a_python_that_cannot_be_followed():  # says: could not be followed
    subprocess.run([sys.executable, "-S", "-c", "pass"])


@pytest.mark.max_peak("1 GiB")
def test_failed_the_same_from_a_shell_between_other_children():  # says: could not be followed
    take_in_a_child(1)
    os.system(f"{sys.executable} -S -c pass")
    take_in_a_child(1)


@pytest.fixture
def signalled():
    """A child that lives on after a signal, and crashes when its input ends."""
    code = """import os, signal, sys
signal.signal(signal.SIGUSR1, signal.SIG_IGN), print(flush=True), sys.stdin.read(), os.abort()"""
    child = subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1)
    child.stdout.readline()
    child.send_signal(signal.SIGUSR1)
    return child


@pytest.mark.max_peak("1 GiB")
def test_failed_a_crash_after_an_earlier_signal(signalled):  # says: it crashed
    signalled.communicate()


@pytest.mark.max_peak("1 GiB")
def test_failed_a_crash_long_after_a_signal(signalled):  # says: it crashed
    signalled.send_signal(signal.SIGUSR1)
    time.sleep(3)
    signalled.communicate()


@pytest.mark.max_peak("1 MiB")
def test_passed_other_programs_are_left_alone():
    before = dict(os.environ)
    assert subprocess.check_output(["/usr/bin/env"], env={"A": "1"}) == b"A=1\n"
    subprocess.run([sys.executable, "--version"], check=True)
    subprocess.run("echo python; true", shell=True, preexec_fn=os.setsid, check=True)
    with pytest.raises(FileNotFoundError):
        subprocess.run(["no-such-python"])
    assert (dict(os.environ), np.empty(1).size) == (before, 1)


def test_passed_a_child_sees_nothing_of_us(devmem):
    code = """import os, sys, threading
print(threading.active_count(), "PYTEST_DEVMEM_PARENT" in os.environ, "numpy" in sys.modules)"""
    with devmem.measure():
        assert subprocess.check_output([sys.executable, "-c", code]) == b"1 False False\n"


@pytest.mark.max_peak("9 MiB", at_least="8 MiB")
def test_passed_a_child_that_outlives_its_test():
    code = f"import sys; {TAKE}; print(flush=True); sys.stdin.read()"
    KEPT.append(subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1))
    KEPT[-1].stdout.readline()


@pytest.mark.max_peak("1 MiB")
def test_passed_and_is_idle_in_the_next():
    KEPT[-1].communicate()
    time.sleep(np.zeros(1)[0])
