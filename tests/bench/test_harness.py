"""The harness, driven on the CPU."""

import json
import platform
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import tc
from bench import __main__ as command
from bench import devices, measure, report, special, streaming
from bench.turns import Turns
from bench.workloads import WORKLOADS


def test_a_run_saves_its_rows_and_resumes(tmp_path, capsys):
    common = ["--device", "cpu", "--no-compile", "--seconds", "0.01", "--out", str(tmp_path)]
    assert command.main(["two_lookups", *common]) == 0
    first = json.loads((tmp_path / "cpu.json").read_text())
    assert first["two_lookups"]["kernel"].keys() == {"tc", "eager"}
    assert "| two_lookups |" in capsys.readouterr().out
    assert (tmp_path / "cpu.png").read_bytes().startswith(b"\x89PNG")

    assert command.main(["two_lookups", "tbmm", "--resume", "--patience", "0", *common]) == 1
    second = json.loads((tmp_path / "cpu.json").read_text())
    assert second == {**first, "tbmm": {"error": "no answer in 0 s"}}
    assert "| tbmm | FAILED: no answer" in (tmp_path / "cpu.md").read_text(encoding="utf-8")


def test_a_wrong_result_is_not_timed():
    wrong = replace(WORKLOADS["tmm_small"], eager=lambda torch, a, b: 1.01 * a @ b.T)
    with pytest.raises(ValueError, match="wrong result"):
        measure.measure(wrong, devices.Host(), 0.01, [])


def test_a_graph_of_large_results_has_few_copies():
    """Counting only the arguments, 200 results of 64 MB would be held at once."""
    gpu = SimpleNamespace(kind="cuda", cache_bytes=50 << 20)
    argument, result = torch.empty(1 << 17, device="meta"), torch.empty(1 << 24, device="meta")
    assert len(measure._rotated(gpu, [argument], [result])) == 2


def test_the_best_baseline_is_the_faster_one():
    assert report.speedups({"kernel": {"tc": 2.0, "eager": 8.0, "compiled": 3.0}}) == (4.0, 1.5)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="resident memory is read from Linux")
def test_peak_memory_sees_the_pairs_that_pytorch_stores_and_that_tc_does_not():
    workload, peaks = streaming.WORKLOADS["kernel_sum"], {}
    arguments = list(map(torch.from_numpy, workload.arguments(**workload.host)))
    for name in ("tc", "eager"):
        call = workload.contenders(torch)[name]
        call(*arguments)
        peaks[name] = devices.Host().peak_memory(call, arguments)
    assert peaks["eager"] > 4 * 4096**2 > 20 * peaks["tc"]


@pytest.mark.slow
@pytest.mark.parametrize("name", special.WORKLOADS)
def test_a_special_workload_agrees_with_its_peer_and_compiles_for_a_gpu(name):
    workload = special.WORKLOADS[name]
    assert measure.measure(workload, devices.Host(), 0.01, [])["kernel"].keys() == {"tc", "eager"}
    compiled = tc.define(workload.source).f.compile(*(tc.Spec(*s) for s in workload.specs().values()), arch="sm_90")
    assert len(compiled.plan["launches"]) <= workload.launches


def test_a_timing_waits_for_those_who_compile_and_goes_before_those_who_come_later(tmp_path):
    turns, order = Turns(tmp_path), []

    def take(name):
        with getattr(turns, name)():
            order.append(name)

    threads = [threading.Thread(target=take, args=[name]) for name in ("alone", "together")]
    with turns.together(), turns.together():
        for thread in threads:
            thread.start()
            thread.join(0.5)
        assert order == []
    for thread in threads:
        thread.join()
    assert order == ["alone", "together"]
