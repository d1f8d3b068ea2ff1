"""The search, with real worker processes."""

import json
import os
import signal
import time

import numpy as np
import pytest

import tc
from tc import cli
from tc.api.binding import bind
from tc.api.tune import arguments, progress, rig, search, space, worker
from tc.runtime.places import HOST
from tests.agreement import last_def, random
from tests.tune import planted

SCALE = "def scale(float(N) X) -> (Y) { Y(n) = 3 * X(n) }"
X = random(1000)


def record_in(folder):
    (path,) = folder.glob("*/*.json")
    return json.loads(path.read_text())


def outcomes(folder):
    return {tc.Options(**trial["options"]): trial["outcome"] for trial in record_in(folder)["trials"]}


@pytest.fixture
def among(monkeypatch):
    """Plants the faults, and limits the search to some candidates."""
    planting = worker.START.replace("from tc", "from tests.tune import planted; planted.plant(); from tc", 1)
    monkeypatch.setattr(worker, "START", planting)
    return lambda *chosen: monkeypatch.setattr(space, "knobs", lambda _: {"unroll": [o.unroll for o in chosen]})


def test_a_crash_a_hang_and_a_wrong_result_each_cost_one_candidate(among, tuning_folder):
    among(planted.CRASHES, planted.HANGS, planted.SKIPS, planted.IMPOSSIBLE, tc.Options(unroll=5), planted.QUICK)
    f = last_def(SCALE)
    assert f.tune(X, seconds=300) == planted.QUICK
    assert outcomes(tuning_folder) == {
        tc.Options(): "timed",
        planted.CRASHES: "crashed",
        planted.HANGS: "hung",
        planted.SKIPS: "wrong",
        planted.IMPOSSIBLE: "impossible",
        tc.Options(unroll=5): "same plan",
        planted.QUICK: "timed",
    }
    assert f.compile(X).options == planted.QUICK
    np.testing.assert_array_equal(f(X), 3 * X)


def test_ctrl_c_keeps_the_best_and_the_next_search_resumes(among, tuning_folder, monkeypatch, capsys):
    among(planted.QUICK, planted.SKIPS)
    f, update = last_def(SCALE), progress.Progress.update
    with monkeypatch.context() as patch:

        def interrupt(self, record):
            if record.options == planted.QUICK:
                signal.raise_signal(signal.SIGINT)
            update(self, record)

        patch.setattr(progress.Progress, "update", interrupt)
        assert f.tune(X, seconds=300) == planted.QUICK
    assert "stopped tuning scale" in capsys.readouterr().err
    first = record_in(tuning_folder)["trials"]
    assert f.tune(X, seconds=300, progress=False) == planted.QUICK
    assert not capsys.readouterr().err
    *kept, new = record_in(tuning_folder)["trials"]
    assert (kept, new["outcome"]) == (first, "wrong")


def test_a_near_shape_starts_from_the_nearest_record_and_a_loser_is_dropped(among, tuning_folder):
    among(planted.QUICK)
    f = last_def(SCALE)
    f.tune(X, seconds=300)
    among(tc.Options())  # nothing is left to find but the hint
    assert f.tune(X[:990], seconds=300) == planted.QUICK
    for path in tuning_folder.glob("*/*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"options": {"unroll": 8}}))
    assert f.tune(X, seconds=300) == tc.Options()


def test_a_hang_cannot_outlast_the_time_given(among, monkeypatch):
    among(planted.HANGS)
    monkeypatch.setattr(search, "LEAST_RUN_LIMIT", 1000)
    started, begin = [], worker.Worker._start
    monkeypatch.setattr(worker.Worker, "_start", lambda self: started.append(begin(self)) or started[-1])
    start = time.monotonic()
    assert last_def(SCALE).tune(X, seconds=5) == tc.Options()
    assert time.monotonic() - start < 10
    with pytest.raises(ProcessLookupError):
        os.kill(started[-1].pid, 0)


def test_inout_arguments_are_left_alone_and_accuracy_is_kept(monkeypatch, tuning_folder):
    monkeypatch.setattr(space, "knobs", lambda _: {"vector": [1]})
    f = last_def("def step(inout float(N) W, float(N) G, float rate) -> () { W(n) = W(n) - rate * G(n) }")
    weights = X.copy()
    assert f.tune(weights[::-2], X[1:501], rate=0.5, seconds=300, options=tc.Options(fast_math=True)).fast_math
    np.testing.assert_array_equal(weights, X)
    assert list(outcomes(tuning_folder).values()) == ["timed", "timed"]
    assert f.compile(weights[::-2], X[1:501], 0.5).options == tc.Options()


def test_the_command_tunes_cuda_in_the_simulator(tmp_path, monkeypatch, capsys, tuning_folder):
    monkeypatch.setattr(space, "knobs", lambda _: {"threads": [64]})
    (tmp_path / "a.tc").write_text(SCALE)
    assert cli.main(["tune", str(tmp_path / "a.tc"), "scale", "300", "--backend", "simulator", "--seconds", "300"]) == 0
    assert eval(capsys.readouterr().out) == last_def(SCALE).compile(X[:300], backend="simulator").options
    assert outcomes(tuning_folder)[tc.Options(threads=64)] == "timed"


def test_an_error_of_the_default_is_the_callers():
    f = last_def("def pick(float(N) X, int32(M) I) -> (Y) { Y(m) = X(I(m)) }")
    with pytest.raises(tc.BoundsError):
        f.tune(X, np.array([1000], np.int32), seconds=300)


def test_too_little_time_gives_the_default(monkeypatch):
    monkeypatch.setattr(search, "_GRACE", 0)
    with pytest.warns(tc.TCWarning, match="more seconds"):
        assert last_def(SCALE).tune(X, seconds=1e-3) == tc.Options()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        *(({"seconds": seconds}, "positive number") for seconds in (0, -1, "3", float("nan"), float("inf"), True)),
        ({"backend": "reference"}, "nothing to tune"),
        ({"options": "naive"}, "tc.Options"),
        ({"backend": "simulator", "options": tc.Options(tile=(7, 3, 5), threads=1024)}, "impossible"),
    ],
)
def test_bad_requests(settings, words):
    f = last_def("def f(float(M,K) A, float(K,N) B) -> (C) { C(m,n) +=! A(m,k) * B(k,n) }")
    with pytest.raises(tc.ArgumentError, match=words):
        f.tune(random(256, 256), random(256, 256), **settings)


@pytest.mark.parametrize("view", [X[1:], X[::-3], X.reshape(10, 100).T[3:], np.broadcast_to(X, (3, 1000)), X[:0]])
def test_the_workers_copies_lie_as_the_arguments_do(view):
    unit = last_def("def f(float(...) X) -> (Y) { Y(...) = X(...) }").unit
    copy = arguments.pack(bind(unit, [view]), [view], ())[0].unpack(HOST)
    np.testing.assert_array_equal(copy, view)
    assert not np.shares_memory(copy, view)
    assert bind(unit, [copy]).arrays[0].layout == bind(unit, [view]).arrays[0].layout


def test_one_huge_value_hides_no_error_in_the_others():
    wanted = np.array([1e30, 1, 2, 0, np.nan, np.inf], np.float32)
    assert rig.agree(wanted * np.float32(1.00001), wanted, 2e-4)
    for n in range(len(wanted)):
        assert not rig.agree(np.where(np.arange(len(wanted)) == n, np.float32(1.5), wanted), wanted, 2e-4)
    assert not rig.agree(np.array([10**9 + 1]), np.array([10**9]), 2e-4)
