"""First uses of tc in a new process, on a thread that is not the main one."""

import pytest

SOURCE = "def f(float(N) X, int(N) at) -> (Y) { Y(i) = X(at(i)) * X(i / 2)  Y(i) = Y(i) + Y(N - 1 - i) }"


def test_a_thread_that_outlives_the_main_one_can_compile(python):
    script = f"""
    import threading, numpy as np, tc
    def late():
        threading.main_thread().join()
        from tc.runtime import cpu
        cpu._UNIT_CHARACTERS = 1  # so that its kernels are built side by side
        print(tc.define({SOURCE!r}, filename="late.tc").f(np.ones(2, np.float32), np.zeros(2, np.int32)))
    threading.Thread(target=late).start()
    """
    assert python(script) == "[2. 2.]\n"


@pytest.mark.parametrize("module", ["tc.api.function", "lark", "tc.reference.run"])
def test_a_fork_waits_for_an_import(python, module):
    script = f"""
    import os, signal, sys, threading, time, numpy as np, tc
    def work():
        return tc.define({SOURCE!r}).f(np.ones(2, np.float32), np.zeros(2, np.int32), backend="reference")
    importing = threading.Event()
    def stall(event, arguments):
        if event == "import" and arguments[0] == {module!r} and not importing.is_set():
            importing.set()
            time.sleep(0.3)
    sys.addaudithook(stall)
    threading.Thread(target=work).start()
    importing.wait()
    if os.fork() == 0:
        signal.alarm(30)
        os._exit(int(work().sum()))
    print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert python(script) == "4\n"


def test_no_import_is_open_to_a_fork(python):
    script = f"""
    import sys, threading, tc
    exposed = []
    def note(event, arguments):
        if event == "import" and threading.get_ident() not in tc.forks._busy:
            exposed.append(arguments[0])
    import numpy as np
    x, at = np.ones(2, np.float32), np.zeros(2, np.int32)
    sys.addaudithook(note)
    f = tc.define({SOURCE!r}, filename="imports.tc").f
    for backend in ("cpu", "reference"):
        f(x, at, backend=backend), f.grad()(x, at, x, backend=backend), tc.stdlib.dot(x, x, backend=backend)
    f.inlined(tc.Spec(2), at), list(f.trace(x, at)), f.compile(x, at, arch="sm_90").explain(), tc.Spec(2, "bfloat16")
    print(exposed)
    """
    assert python(script) == "[]\n"
