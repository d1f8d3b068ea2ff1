"""The tests marked `gpu`, a row each: a pytest session whose loop runs the tests that it is sent."""

from __future__ import annotations

import os
import sys
from multiprocessing.connection import Connection

import pytest

from bench import workers
from tc.runtime import driver


class _Server:
    def __init__(self, channel: Connection) -> None:
        self._channel = channel
        self._reports: list[pytest.TestReport] = []
        self._not_collected: dict[str, workers.Row] = {}

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            reason = report.longreprtext.strip().splitlines()[-1]
            self._not_collected[report.nodeid] = {"skipped" if "ModuleNotFoundError" in reason else "error": reason}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = {item.nodeid: item for item in session.items}
        ordered = workers.in_turn(items, lambda name: name.partition("::")[0])
        ordered.sort(key=lambda name: items[name].get_closest_marker("slow") is not None)
        names = [*self._not_collected, *ordered]
        workers.serve(self._channel, names, lambda name: self._not_collected.get(name) or self._run(items[name]))
        return True

    def _run(self, item: pytest.Item) -> workers.Row:
        self._reports.clear()
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        row: workers.Row = {}
        for report in self._reports:
            if report.failed:
                reason = getattr(getattr(report.longrepr, "reprcrash", None), "message", report.longreprtext)
                row = {"error": reason[:2000], "traceback": report.longreprtext[-4000:], **row}
            elif report.skipped:
                row = {"skipped": report.longrepr[2] if isinstance(report.longrepr, tuple) else "expected to fail"}
        try:  # a fault shows late, and must be this row's
            driver.cupy().cuda.Device().synchronize()
        except Exception as error:
            return workers.failure(error) | row
        return {**row, "healthy": "error" not in row or "captur" not in row["error"]}  # a capture may still be open


def work(channel: Connection) -> None:
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # whatever plugins the machine has are not ours
    os.environ["OMP_NUM_THREADS"] = "1"
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    status = pytest.main(["-m", "gpu", "--tb=short", "-p", "no:cacheprovider"], [_Server(channel)])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        raise RuntimeError(f"pytest ended with {status!r}; run `pytest -m gpu` to see why")
