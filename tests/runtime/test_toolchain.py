import shutil

import pytest

from tc.diagnostics import BackendError
from tc.runtime import toolchain


@pytest.mark.parametrize(("language", "prefix"), [("c", ""), ("c++", 'extern "C" ')])
def test_builds_and_loads_under_an_odd_path(language, prefix, tmp_path, monkeypatch):
    monkeypatch.setenv("TC_CACHE_DIR", str(tmp_path / "-café $(x) 'q'"))
    assert toolchain.load_library(prefix + "int answer(void) { return N; }", language, ["-DN=42"]).answer() == 42


def test_a_changed_header_or_flag_rebuilds(tmp_path):
    source = '#include "n.h"\nint answer(void) { return N + M; }'
    for n, m in [(1, 10), (2, 10), (2, 20)]:
        (tmp_path / "n.h").write_text(f"#define N {n}\n")
        assert toolchain.load_library(source, "c", [f"-DM={m}"], [tmp_path]).answer() == n + m


def test_cc_is_respected_and_a_warm_build_does_not_run_it(tmp_path, monkeypatch):
    wrapper = tmp_path / "my cc"
    wrapper.write_text(f'#!/bin/sh\necho ran >> "{tmp_path}/log"\nexec {shutil.which("cc")} "$@"\n')
    wrapper.chmod(0o700)
    monkeypatch.setenv("CC", f"'{wrapper}' -DN=7")
    for _ in range(2):
        assert toolchain.load_library("int answer(void) { return N; }", "c").answer() == 7
    assert (tmp_path / "log").read_text() == "ran\n"


def test_failures_name_the_remedy(monkeypatch):
    with pytest.raises(BackendError, match="nonsense"):
        toolchain.build_library("nonsense here", "c")
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(BackendError, match="CXX is 'no-such-compiler'"):
        toolchain.find("c++")
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(BackendError, match="Install one"):
        toolchain.find("c")
