import json
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tc.cli import main
from tc.runtime import nvrtc

SOURCE = """
def twice(float x) -> (y) { y = 2 * x }
def scale<T>(T(R, C) X, float a, def g) -> (file) { file(r, c) = T(g(a * X(r, c))) }
def look(inout float(N) X, int64(M) at) -> (Y) { Y(m) = X(at(m))  X(i) = 7 }
"""


@pytest.fixture
def tc(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("a.tc").write_text(SOURCE)
    np.save("x.npy", np.ones((2, 3), np.float32))

    def run(line):
        status = main(line.split())
        return status, *capsys.readouterr()

    return run


def test_check_reports_every_file(tc):
    Path("bad.tc").write_text("def f(float x) -> (y) {\n  y = x ** 2 }")
    Path("odd.tc").write_text("def f(float(N) X) -> (s) { s += X(i) }")
    status, out, err = tc("check bad.tc missing.tc odd.tc a.tc")
    assert (status, out) == (1, "odd.tc: ok (f)\na.tc: ok (twice, scale, look)\n")
    assert [line.split(":")[:2] for line in err.splitlines() if not line.startswith(" ")] == [
        ["error", " bad.tc"],
        ["error", " missing.tc"],
        ["warning", " odd.tc"],
    ]
    assert tc("check odd.tc")[0] == 0


def test_imports(tc):
    Path("b.tc").write_text("def f(float x) -> (y) { y = twice(x) }")
    assert tc("check b.tc")[0] == 1
    assert tc("run b.tc f --import a.tc -1e-1 --backend reference") == (0, "y: float32[]\n-0.2\n", "")


def test_run_saves_results_by_name(tc):
    assert tc("run a.tc scale x.npy g=twice a=-3 -o out") == (0, "file: float32[2, 3]\n", "")
    assert_array_equal(np.load("out")["file"], np.full((2, 3), -6))


def test_random_data_is_seeded_and_fits_its_parameter(tc):
    first, again, other = (tc(f"run a.tc look 5 9 --backend reference --seed {seed}") for seed in (1, 1, 2))
    assert first == again != other
    assert "Y: float32[9]" in first[1]
    assert "X: float32[5]\n[7. 7. 7. 7. 7.]" in first[1]
    assert "file: float16[4, 2]" in tc("run a.tc scale 4x2:half 1 fabs --backend reference")[1]


def test_bfloat16_is_read_and_saved(tc):
    np.save("b.npy", np.full((1, 2), 1.5, ml_dtypes.bfloat16))
    assert tc("run a.tc scale b.npy 1 twice --backend reference -o out.npz")[1] == "file: bfloat16[1, 2]\n"
    assert_array_equal(np.load("out.npz")["file"], [[3, 3]])


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("run a.tc scal 2x2 1 fabs", "did you mean scale"),
        ("run a.tc scale 2x2", "missing its arguments a, g"),
        ("run a.tc scale 2by2 1 fabs", "a shape such as 128x1024"),
        ("run a.tc scale 2x2 2x2 fabs", "needs a number"),
        ("run a.tc scale none.npy 1 fabs", "none.npy: No such file"),
        ("run a.tc scale junk.npy 1 fabs", "numpy.save"),
        ("run a.tc scale 9999999x9999999 1 fabs", "cannot allocate"),
        ("run a.tc twice 1 --backend reference -o no/out.npz", "no/out.npz: No such file"),
        ("run a.tc twice 1 --option tf33", "no option tf33"),
        ("run a.tc twice 1 --option threads=many", "threads is an integer"),
        ("show a.tc twice 1 --stage c --backend cuda", "no stage c"),
        ("show a.tc twice 1 --arch hopper", "sm_75"),
        ("check .", "directory"),
    ],
)
def test_mistakes_get_one_message(tc, line, words):
    Path("junk.npy").write_text("1,2,3")
    status, out, err = tc(line)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert words in err


@pytest.mark.parametrize(
    ("stage", "words"),
    [
        ("inlined", "def scale("),
        ("schedule", "y = 2 * x"),
        ("cuda", "__global__"),
        ("c", "scale"),
        ("explain", "1 launch"),
        ("explain --backend cpu", "tasks"),
        pytest.param(
            "ptx --arch sm_80", ".target sm_80", marks=pytest.mark.skipif(not nvrtc.available(), reason="NVRTC")
        ),
    ],
)
def test_show(tc, stage, words):
    status, out, err = tc(f"show a.tc scale 128x1024 0.5 twice --stage {stage}")
    assert (status, err) == (0, "")
    assert words in out


def test_show_plan_is_json_and_takes_options(tc):
    plan = json.loads(tc("show a.tc scale 128x1024 0.5 twice --stage plan --option threads=64")[1])
    assert (plan["arch"], plan["buffers"][0]["shape"], plan["launches"][0]["block"]) == (
        "sm_90",
        [128, 1024],
        [64, 1, 1],
    )


def test_doctor_tells_the_truth(tc, monkeypatch):
    monkeypatch.setenv("CXX", "false")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = subprocess.run([sys.executable, "-m", "tc", "doctor"], cwd=Path(__file__).parents[2], capture_output=True)
    verdicts = dict(line.split()[:2] for line in done.stdout.decode().splitlines() if not line.startswith(" "))
    expected = {"reference": "works", "cpu": "works", "simulator": "no", "cuda": "no", "cache": "works"}
    assert (done.returncode, verdicts) == (0, {**expected, "NVRTC": "works" if nvrtc.available() else "no"})


@pytest.mark.parametrize(
    ("kind", "text", "said"),
    [
        ("int", "1.5", "n is 1.5, but its type, int32, holds only whole numbers"),
        ("int", "nan", "only whole numbers"),
        ("int", "3000000000", "holds only -2147483648 to 2147483647"),
        ("byte", "-1", "holds only 0 to 255"),
        ("bool", "2", "holds only 0 to 1"),
        ("half", "1e5", "too large for its type"),
        ("float", "1e39", "too large for its type"),
        ("double", "1" + "0" * 400, "too large for its type"),
        ("double", "1e999", "too large for any type"),
    ],
    ids=lambda value: value[:12],
)
def test_an_inout_scalar_is_never_changed_to_fit(tc, kind, text, said):
    Path("b.tc").write_text(f"def f(inout {kind} n) -> () {{ n = n }}")
    status, out, err = tc(f"run b.tc f {text} --backend reference")
    assert (status, out) == (1, "")
    assert said in err


@pytest.mark.parametrize(("kind", "text"), [("uint64", str(2**64 - 1)), ("bfloat16", "-inf"), ("bool", "True")])
def test_an_inout_scalar_that_fits_is_kept(tc, kind, text):
    Path("b.tc").write_text(f"def f(inout {kind} n) -> () {{ n = n }}")
    status, out, _ = tc(f"run b.tc f {text} --backend reference")
    assert (status, out.split()[-1]) == (0, text)


def test_a_damaged_header_gives_a_message(tc):
    whole, line = Path("x.npy").read_bytes(), "run a.tc scale bad.npy 2 tanh --backend reference"
    changes = [(b"}", b"["), (b"}", b" "), (b"'<f4'", b"[1,2]"), (b"'<f4'", b"()   "), (b"'descr'", b"[]     ")]
    changes += [(b"(2, 3), }" + b" " * 20, (b"(%d,), }" % length).ljust(29)) for length in (-7, 2**50, 2**70)]
    for damaged in [*(whole.replace(old, new) for old, new in changes), whole[:9], whole[:40], whole[:-1]]:
        Path("bad.npy").write_bytes(damaged)
        status, _, err = tc(line)
        assert (status, err[:17]) == (1, "error: bad.npy is")
    Path("bad.npy").write_bytes(whole.replace(b"(2, 3)", b"(1, 3)"))
    assert "holds more than the array of shape (1, 3)" in tc(line)[2]
