"""A kernel that goes wrong is an error, and the process goes on."""

import faulthandler
import os
import signal
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from ptx_kit import build, call, launch, run

from pytest_devmem.compute.kernels.module import TIME_LIMIT_VARIABLE, KernelError

FORMS = ["trap", "brkpt"]
DECLARATIONS = f""".shared .align 4 .b8 S[128]; .global .b8 text[] = {{120, 0}};
    .func endless(.param .b32 x) {{ {call("endless", 0)} ret; }}
    .func spin(.param .b32 x) {{ again: bra again; }}
    .extern .func __assertfail(.param .b64 a, .param .b64 b, .param .b32 c, .param .b64 d, .param .b64 e);"""
ASSERT = """.param .b64 s; .param .b32 n; mov.u64 %rd0, {}; st.param.b64 [s], %rd0;
    st.param.b32 [n], 12; call __assertfail, (s, s, n, s, s);"""
COPY = "ld.global.u32 %r0, [%at]; st.global.u32 [%bt], %r0;"
WAIT = "st.global.u32 [%b], 1; poll: ld.volatile.global.u32 %r0, [%a]; setp.eq.u32 %p0, %r0, 0; @%p0 bra poll;"


@pytest.fixture(scope="module")
def still_works():
    kernel = build(f"{COPY} bar.sync 0;")

    def still_works():
        source, target = np.arange(64, dtype=np.uint32), np.zeros(64, np.uint32)
        launch(kernel, source, target, block=64)
        return (source == target).all()

    return still_works


FAULTS = {
    **dict.fromkeys(map("{};".format, FORMS), "trap instruction"),
    "st.global.u32 [0], 1;": "illegal address 0x0",
    "ld.global.u32 %r0, [%c+16]; st.global.u32 [%a], %r0; bar.sync 0;": "illegal address 0x10",
    "mov.u64 %rd0, 0xDEADBEEFDEADBEE0; red.add.u32 [%rd0], 1;": "illegal address",
    "st.shared.u32 [S+100000], 1;": "offset 100000 of shared memory",
    "mov.u32 %r0, S; st.shared.u32 [%r0+-4], 1;": "offset -4 of shared memory",
    ".local .u32 L[4]; st.local.u32 [L+100000], 1;": "illegal address",
    ".local .u32 L[4]; st.local.u32 [L+-4], 1;": "illegal address",
    "st.global.u32 [%a+2], 1;": "misaligned address",
    "ld.global.v2.u32 {%r0, %r1}, [%at]; bar.sync 0;": "misaligned address",
    "st.shared.u16 [S+1], 1;": "misaligned address",
    call("endless", 0): "overflowed the stack",
    f"mov.u64 %rd0, 8; {call('%rd0', 0)}": "jumped to an illegal address",
    "one: .branchtargets end; brx.idx %t, one; end:": "jumped to an illegal address",
    ASSERT.format("text"): "the assertion `x` failed at x:12",
    ASSERT.format(8): "illegal address",
    "bar.sync 16;": "barrier 16",
    "bar.sync 1, 96;": "can never end",
    "shr.u32 %r0, %t, 5; bar.sync %r0;": "can never end",
    "setp.eq.u32 %p0, %t, 0; @%p0 bar.warp.sync -1; bar.sync 0;": "mask 0xffffffff",
    "again: bra again;": f"time limit.*{TIME_LIMIT_VARIABLE}",
    "again: bar.sync 0; bra again;": "time limit",
    call("spin", 0): "time limit",
    WAIT: "seems to wait for a store",
}


@pytest.mark.parametrize("body", FAULTS, ids=[f"{n} {m}" for n, m in enumerate(FAULTS.values())])
def test_a_fault_is_an_error_and_later_launches_work(body, monkeypatch, still_works):
    monkeypatch.setenv(TIME_LIMIT_VARIABLE, "0.02")
    with pytest.raises(KernelError, match=f"the kernel k failed in block .*{FAULTS[body]}"):
        run(body, *np.zeros((2, 256), np.uint32), before=DECLARATIONS, block=64)
    assert still_works()


def test_a_grid_that_is_too_large_to_finish_is_an_error(monkeypatch):
    monkeypatch.setenv(TIME_LIMIT_VARIABLE, "0.002")
    with pytest.raises(KernelError, match="for all blocks"):
        run("", grid=(2**31 - 1, 65535, 1))


def test_more_shared_memory_than_the_launch_asked_for_faults():
    store = "mov.u32 %r1, D; st.shared.u32 [%r1+4092], 1;"
    kernel = build(store, ".extern .shared .align 4 .b8 D[];")
    launch(kernel, shared=4096)
    with pytest.raises(KernelError, match="at offset 4092 of shared memory"):
        launch(kernel, shared=0)


@pytest.mark.parametrize("arguments", [[bytes(8)] * 2, [bytes(4)] * 3])
def test_arguments_must_fit_the_parameters(arguments):
    with pytest.raises(ValueError, match="argument"):
        build("trap;").launch((1, 1, 1), (1, 1, 1), 0, arguments)


@pytest.mark.parametrize("body", ["again: bra again;", "again: bar.sync 0; bra again;"])
def test_ctrl_c_stops_a_kernel(body, still_works):
    kernel = build(body)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            launch(kernel)
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert still_works()


def test_threads_compile_launch_and_fail_at_once():
    counter = np.zeros(1, np.uint32)

    def work(_):
        kernel = build("red.global.add.u32 [%a], 1;")
        for _ in range(20):
            launch(kernel, counter, grid=50)
            with pytest.raises(KernelError):
                launch(kernel, 0)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(8)))
    assert counter == 8 * 20 * 50 * 32


def _while_a_kernel_runs(action, ending=""):
    """Calls `action` while a kernel on another thread waits for it. Returns the launch's future."""
    done, started = np.zeros((2, 1), np.uint32)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(launch, build(WAIT + ending), done, started)
        while not (started or future.done()):
            pass
        try:
            action()
        finally:
            done[0] = 1
    return future


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_child_of_a_fork_launches_while_its_parent_does(still_works):
    def fork():
        if (child := os.fork()) == 0:
            status = 1
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(60)
                with pytest.raises(KernelError):
                    run(COPY)
                status = int(not still_works())
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0

    assert _while_a_kernel_runs(fork).result() is None


def test_faulthandler_may_change_while_a_kernel_runs():
    if not faulthandler.is_enabled():
        pytest.skip("pytest's faulthandler is switched off")

    def restart():
        faulthandler.disable()
        faulthandler.enable(sys.__stderr__)

    with pytest.raises(KernelError, match="illegal address"):
        _while_a_kernel_runs(restart, "st.global.u32 [0], 1;").result()


def _python(source, folder, *arguments):
    (folder / "test_it.py").write_text("from ptx_kit import *\n" + textwrap.dedent(source))
    paths = os.pathsep.join([str(Path(__file__).parent), *filter(None, sys.path)])
    environment = os.environ | {"PYTHONPATH": paths, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, *arguments, "test_it.py"]
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=120
    )


def test_a_crash_of_the_host_still_reaches_faulthandler(tmp_path):
    source = """
        import ctypes, resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with pytest.raises(RuntimeError):
            run("st.global.u32 [0], 1;")
        print("caught", flush=True)
        ctypes.string_at(8)
    """
    result = _python(source, tmp_path, "-X", "faulthandler")
    assert (result.returncode, result.stdout) == (-signal.SIGSEGV, "caught\n")
    assert "string_at" in result.stderr


def test_pytest_timeout_stops_a_kernel_and_a_daemon_thread_does_not_hold_up_the_exit(tmp_path):
    pytest.importorskip("pytest_timeout")
    source = """
        import threading
        kernel = build("again: bra again;")
        @pytest.mark.timeout(0.1)
        def test_endless():
            launch(kernel)
        def test_daemon():
            threading.Thread(target=launch, args=[kernel], daemon=True).start()
    """
    result = _python(source, tmp_path, "-m", "pytest", "-p", "pytest_timeout")
    assert result.returncode == 1, result.stderr
    assert "Timeout" in result.stdout
    assert "1 failed, 1 passed" in result.stdout


def test_a_thread_with_a_small_stack_survives_endless_recursion(still_works):
    kernel = build(call("endless", 0), DECLARATIONS)
    earlier = threading.stack_size(128 << 10)
    try:
        with ThreadPoolExecutor(1) as pool, pytest.raises(KernelError):
            pool.submit(launch, kernel).result()
    finally:
        threading.stack_size(earlier)
    assert still_works()
