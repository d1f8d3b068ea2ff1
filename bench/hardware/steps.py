"""The steps, and how they share the time."""

from __future__ import annotations

import math
import os
import queue
import re
import sys
import time
from collections.abc import Sequence
from concurrent import futures
from dataclasses import dataclass

from bench.hardware.record import START, Record, verdict
from bench.workers import Row, Worker

_STARTING_SECONDS = 120  # importing PyTorch from a cold disk is slow


@dataclass(frozen=True)
class Step:
    name: str
    module: str  # what a `Worker` runs
    minutes: float  # over all runs, before the steps after it have their turn
    patience: float  # seconds after which a row has hung
    jobs: int = 1  # the most rows at a time


STEPS = {
    step.name: step
    for step in (
        Step("kernels", "bench.hardware.kernels", 1.5, 30, jobs=8),
        Step("benchmark", "bench.hardware.benchmark", 4, 150, jobs=14),
        Step("call-cost", "bench.call_cost", 0.5, 60),
        Step("tests", "bench.hardware.tests", 9, 90, jobs=16),
        Step("sanitizer", "bench.hardware.sanitizer", 4, 120, jobs=8),
    )
}


def run_steps(steps: Sequence[Step], record: Record, deadline: float, only: re.Pattern[str]) -> None:
    """Each step has its minutes in turn. Then those that are not done have what is left, in the same order."""
    for step in steps:
        if record.names(step.name, "failed") == [START]:  # the machine may have been mended
            record.expect(step.name, [START])
    for limited in (True, False):
        for step in steps:
            now, progress = time.monotonic(), record.step(step.name)
            turn_ends = now + 60 * step.minutes - progress["seconds"] if limited else math.inf
            if now < min(turn_ends, deadline) and record.names(step.name, "left", only):
                _take_turn(step, record, only, turn_ends, deadline)
    record.save()


def _take_turn(step: Step, record: Record, only: re.Pattern[str], turn_ends: float, deadline: float) -> None:
    """No row starts after `turn_ends`. One that is running at the `deadline` is left for the next run."""
    progress, began = record.step(step.name), time.monotonic() - record.step(step.name)["seconds"]
    workers = [Worker(step.module) for _ in range(min(step.jobs, os.cpu_count() or 1))]
    idle: queue.LifoQueue[Worker] = queue.LifoQueue()
    for worker in reversed(workers):
        idle.put(worker)

    def attempt(name: str) -> Row | None:
        if time.monotonic() > turn_ends:
            return None
        worker = idle.get()
        try:
            greeting, start = worker.start(_STARTING_SECONDS), time.monotonic()
            row = greeting if "error" in greeting else worker.row(name, step.patience)
            return {**row, "seconds": round(time.monotonic() - start, 2)}
        finally:
            idle.put(worker)

    pool = futures.ThreadPoolExecutor(len(workers))
    try:
        greeting = pool.submit(workers[0].start, _STARTING_SECONDS).result(deadline - time.monotonic())
        if "error" in greeting:
            record.step(step.name)["rows"] = {name: row for name, row in progress["rows"].items() if row}
            record.add(step.name, START, greeting)
            return
        record.expect(step.name, greeting["names"])
        attempts = {pool.submit(attempt, name): name for name in record.names(step.name, "left", only)}
        for done in futures.as_completed(attempts, deadline - time.monotonic()):
            if (row := done.result()) is not None:
                record.add(step.name, attempts[done], row)
                progress["seconds"] = time.monotonic() - began
                record.save()
                if verdict(row) == "failed":
                    print(f"{step.name}: {attempts[done]} failed", file=sys.stderr, flush=True)
    except TimeoutError:
        pass
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.close()
        progress["seconds"] = time.monotonic() - began
        record.save()
