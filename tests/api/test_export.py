"""An exported executable runs with no compiler, and a file that cannot be trusted is refused."""

import inspect
import json
import zipfile

import numpy as np
import pytest

import tc
from tc import cli
from tc.runtime import nvrtc

SOURCE = """# Adds rows of a table.
def f(int32(L) ids, float(E, D) table, inout float(D) seen, int step, float gain = 2) -> (Y) {
    require L != 5
    Y(l, d) = table(ids(l * step), d) * gain
    seen(d) += table(ids(l), d)
}"""
TABLE = np.arange(28, dtype=np.float32).reshape(7, 4)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "a model é.tcx"
    given = np.zeros(9, np.int32), TABLE, np.zeros(4, np.float32), 1
    tc.define(SOURCE).f.compile(*given, 0.5, dynamic={"L": 40}).export(path)
    return path


def test_every_size_gives_what_the_def_does(path):
    loaded, f = tc.load_executable(path), tc.define(SOURCE).f
    for length in (0, 1, 2, 17, 32, 33, 40):
        ids, seen = np.arange(length, dtype=np.int32) % 7, np.ones((2, 8), np.float32)
        got = loaded(ids, np.asfortranarray(TABLE), seen[0, ::2], 1, gain=3)
        np.testing.assert_array_equal(got, f(ids, TABLE, seen[1, ::2], 1, 3, backend="reference"))
        np.testing.assert_array_equal(*seen)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"ids": np.zeros(5, np.int32)}, tc.CompileError, "L != 5"),
        ({"ids": np.int32([0, 7])}, tc.BoundsError, "subscript is 7"),
        ({"ids": np.zeros(41, np.int32)}, tc.ArgumentError, r"up to ids = int32\[40\], not ids = int32\[41\]"),
        ({"table": TABLE[:6]}, tc.ArgumentError, r"for table = float32\[7, 4\], not"),
        ({"step": 2}, tc.ArgumentError, "for step = 1, not step = 2"),
        ({"gain": 1j}, tc.ArgumentError, "cannot take"),
    ],
)
def test_calls_that_it_cannot_serve(path, changes, error, message):
    given = {"ids": np.int32([0, 1]), "table": TABLE, "seen": np.zeros(4, np.float32), "step": 1, "gain": 1.0}
    loaded = tc.load_executable(path)
    loaded(**given)
    with pytest.raises(error, match=message):
        loaded(**given | changes)


def test_it_needs_no_compiler_and_no_cache(path, python, tmp_path):
    script = f"""
    import sys
    sys.modules.update(lark=None, islpy=None, opt_einsum=None)
    import numpy as np, tc
    print(tc.load_executable({str(path)!r})(np.int32([1, 0]), np.ones((7, 4), "f"), np.zeros(4, "f"), 1, 3.0).sum())
    """
    assert python(script, PATH="", CC="", TC_CACHE_DIR=str(tmp_path / "empty")) == "24.0\n"


def rewritten(path, new, change):
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(new, "w") as archive:
        manifest = json.loads(old.read("manifest.json"))
        archive.writestr("manifest.json", json.dumps(manifest | change(manifest)))
        for name in old.namelist()[1:]:
            archive.writestr(name, old.read(name))
    return new


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: {"format": 2}, "has format 2.*upgrade"),
        (lambda m: {"machine": m["machine"] | {"extensions": ["avx4096"]}}, "with avx4096, which this one lacks"),
        (lambda m: {"machine": m["machine"] | {"system": "Plan9 on mips"}}, "built for Plan9 on mips"),
        (lambda m: {"calls": []}, "damaged"),
    ],
)
def test_a_file_for_another_release_or_machine(path, tmp_path, change, message):
    with pytest.raises(tc.BackendError, match=message):
        tc.load_executable(rewritten(path, tmp_path / "other", change))


def test_a_damaged_file(path, tmp_path):
    whole, broken = path.read_bytes(), tmp_path / "broken"
    flipped = [whole[:n] + bytes([whole[n] ^ 4]) + whole[n + 1 :] for n in (0, 200, len(whole) // 2, len(whole) - 5)]
    for content in (b"", b"def f() -> () {}", whole[:-1], whole[: len(whole) // 2], *flipped):
        broken.write_bytes(content)
        with pytest.raises(tc.BackendError, match="cut short, damaged"):
            tc.load_executable(broken)


def test_the_command(tmp_path):
    (tmp_path / "m.tc").write_text("def f(float(L) X) -> (s) { s +=! X(l) }")
    assert cli.main(["export", str(tmp_path / "m.tc"), "f", "3", "-o", str(tmp_path / "m"), "--dynamic", "L=4"]) == 0
    assert tc.load_executable(tmp_path / "m")(np.ones(4, np.float32)) == 4


def test_what_cannot_be_exported_leaves_no_file(tmp_path):
    f = tc.define("def f(float(M, N) X) -> (s) { s +=! X(m, n) }").f
    with pytest.raises(tc.ArgumentError, match="not reference"):
        f.compile(TABLE, backend="reference").export(tmp_path / "m")
    with pytest.raises(tc.ArgumentError, match="each combination"):
        f.compile(TABLE, backend="cuda", arch="sm_90", dynamic={"M": 500, "N": 500}).export(tmp_path / "m")
    assert not list(tmp_path.iterdir())


@pytest.mark.gpu
@pytest.mark.skipif(not nvrtc.available(), reason="needs NVRTC")
def test_on_a_gpu(tmp_path, monkeypatch):
    softmax = tc.stdlib.softmax
    softmax.compile(TABLE, backend="cuda").export(tmp_path / "own")
    softmax.compile(TABLE, backend="cuda", arch="sm_75").export(tmp_path / "old")
    monkeypatch.delattr(nvrtc, "cubins")
    np.testing.assert_allclose(tc.load_executable(tmp_path / "own")(TABLE), softmax(TABLE, backend="cpu"), rtol=1e-5)
    if tc.runtime.cuda.target(None).capability != 75:
        with pytest.raises(tc.BackendError, match="built for sm_75"):
            tc.load_executable(tmp_path / "old")


def test_a_function_shows_its_signature_and_source():
    f = tc.define(SOURCE).f
    keywords = "*, backend=None, outputs=None, options=None, unchecked=False"
    own = "ids: int32(L), table: float(E, D), seen: inout float(D), step: int, gain: float = 2"
    assert str(inspect.signature(f)) == f"({own}, {keywords}) -> (Y)"
    assert "# Adds rows" in f._repr_html_() and "-&gt; (Y)" in f._repr_html_()
    odd = tc.define("def f(float lambda, float(N) options, def g) -> (Y) { Y = options }").f
    assert str(inspect.signature(odd.grad())).startswith("(lambda: float, options_: float(N), /, g: def, dY=...")
