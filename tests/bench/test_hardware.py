"""`python -m bench.hardware`: how it spends its time and keeps its results, and whole runs on a simulated GPU."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

import tc
from bench.hardware import kernels, sanitizer
from bench.hardware.record import Record
from bench.hardware.steps import Step, run_steps

ROOT = Path(__file__).parents[2]
ALL = re.compile("")


def step(name="step", minutes=1, patience=60, jobs=1, module="tests.bench.planted"):
    return Step(name, module, minutes, patience, jobs)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Gives the record as it is on disk, and the rows that were begun."""

    def once(rows, *steps, seconds=120, retry=False):
        log, record = tmp_path / "log", Record(tmp_path / "record.json")
        log.write_text("")
        monkeypatch.setenv("PLANTED_LOG", str(log))
        monkeypatch.setenv("PLANTED_ROWS", rows)
        record.begin_run({})
        record.forget_failures([each.name for each in steps] * retry, ALL)
        run_steps(steps, record, time.monotonic() + seconds, ALL)
        return Record(record.path), log.read_text().split()

    return once


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_hang_a_crash_and_an_error_cost_one_row_each(run, jobs, tmp_path):
    rows = "first hangs second crashes third raises last"
    record, _ = run(rows, step(patience=2, jobs=jobs))
    assert record.names("step", "passed") == ["first", "second", "third", "last"]
    errors = [record.step("step")["rows"][name]["error"] for name in record.names("step", "failed")]
    assert errors == ["no answer in 2 s", "the process died", "ValueError: wrong result"]
    child = subprocess.run(["ps", "-o", "stat=", (tmp_path / "child").read_text()], capture_output=True, text=True)
    assert child.stdout.strip()[:1] in ("", "Z"), "what the hung row started lives on"
    assert run(rows, step())[1] == []


def test_a_run_ends_on_time_and_the_next_goes_on(run):
    began = time.monotonic()
    record, _ = run("first raises hangs last", step(), seconds=10)
    assert time.monotonic() - began < 40
    assert record.names("step", "left") == ["hangs", "last"]
    record, begun = run("first raises last", step())
    assert begun == ["last"]
    assert [row["run"] for row in record.step("step")["rows"].values()] == [0, 0, 1]
    assert run("first raises last", step(), retry=True)[1] == ["raises"]


def test_a_step_that_has_had_its_minutes_goes_on_after_the_others(run):
    record, _ = run("first", step("long"))
    record.step("long")["seconds"] = 61
    record.expect("long", ["first", "second"])
    record.save()
    assert run("first second", step("long"), step("next"))[1] == ["first", "second", "second"]


def test_a_step_that_cannot_start_stops_no_other_and_is_tried_again(run):
    record, _ = run("first", step("broken", module="absent"), step())
    assert "No module named 'absent'" in record.summary()
    assert record.names("step", "passed") == ["first"]
    record, _ = run("first", step("broken"))
    assert +record.counts("broken") == {"passed": 1}


def hardware(*arguments, python=(), **settings):
    command = [sys.executable, *python, "-m", "bench.hardware", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, **settings)


def test_missing_packages_are_named_with_the_remedy(tmp_path):
    done = hardware("--out", tmp_path / "record.json", "--wheels", tmp_path, python=["-S", "-E"])
    assert done.returncode == 2
    assert "lacks islpy, lark" in done.stderr and "make wheels" in done.stderr


def test_another_file_is_not_overwritten(tmp_path):
    (tmp_path / "notes.json").write_text("[1, 2]")
    done = hardware("--out", tmp_path / "notes.json")
    assert (done.returncode, (tmp_path / "notes.json").read_text()) == (2, "[1, 2]")
    assert "is not a record" in done.stderr


@pytest.mark.parametrize("name", kernels.PROBES)
def test_each_probe_is_of_its_class(name):
    probe = kernels.PROBES[name]
    specs = [tc.Spec(*spec) for spec in probe.workload.specs().values()]
    compiled = tc.define(probe.workload.source).f.compile(*specs, arch="sm_90", options=probe.workload.options)
    assert any(probe.mapping in kernel.mapping for kernel in compiled._plan().explanations)


def test_the_sanitizer_checks_probes_that_exist():
    assert set(sanitizer._SHARING.split()) <= kernels.PROBES.keys()


@pytest.mark.slow
def test_a_whole_run(simulated_gpu, tmp_path):
    """The sanitizer here is a script that runs the program, and finds a race in one."""
    script = tmp_path / "compute-sanitizer"
    script.write_text('#!/bin/sh\n[ "$2" = racecheck ] && { echo "1 hazard"; exit $4; }\nshift 6\nexec "$@"\n')
    script.chmod(0o755)
    environment = simulated_gpu | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    only, out = (
        r"^\w+$|check transpose|test_a_new_thread|test_torch_graph$|test_attention\[cuda.*200",
        tmp_path / "r.json",
    )
    assert hardware("--out", out, "--only", only, env=environment).returncode == 1
    saved, record = json.loads(out.read_text()), Record(out)
    assert saved["runs"][0]["arch"] == "sm_90" and "numpy" in saved["runs"][0]["packages"]
    assert record.names("kernels", "passed") == list(kernels.PROBES)
    assert "sees no GPU" in "".join(saved["summary"])
    assert (record.counts("tests")["passed"], record.counts("tests")["skipped"]) == (2, 1)
    assert record.names("sanitizer", "passed") == ["memcheck transpose"]
    assert record.names("sanitizer", "failed") == ["racecheck transpose"]
