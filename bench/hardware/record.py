"""The one file of results. It is whole after every row, and is all that a later run needs in order to go on."""

from __future__ import annotations

import collections
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from bench import report
from bench.workers import Row

FORMAT = 1
START = "(start)"  # the row of a step that could not start
_MOST_LISTED = 20


def verdict(row: Row | None) -> str:
    return "left" if row is None else "failed" if "error" in row else "skipped" if "skipped" in row else "passed"


class Record:
    """`runs` describes the machine at each run. `steps` has the seconds spent, and the rows: `None` until they run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            saved = json.loads(path.read_bytes()) if path.exists() else {"format": FORMAT, "runs": [], "steps": {}}
            if saved["format"] != FORMAT:
                raise ValueError(f"its format is {saved['format']}")
            self.runs: list[Row] = saved["runs"]
            self._steps: dict[str, dict[str, Any]] = saved["steps"]
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a record to go on from ({error!r}); name another with --out") from None

    def begin_run(self, machine: Row) -> None:
        self.runs.append(machine)
        self.save()

    def step(self, name: str) -> dict[str, Any]:
        return self._steps.setdefault(name, {"seconds": 0.0, "rows": {START: None}})

    def expect(self, step: str, names: Iterable[str]) -> None:
        """Rows that have run are kept even if the step no longer has them."""
        done = {name: row for name, row in self.step(step)["rows"].items() if row and name != START}
        self.step(step)["rows"] = dict.fromkeys(names) | done

    def add(self, step: str, name: str, row: Row) -> None:
        self.step(step)["rows"][name] = {**row, "run": len(self.runs) - 1}

    def names(self, step: str, kind: str, only: re.Pattern[str] | None = None) -> list[str]:
        rows = self.step(step)["rows"].items()
        return [name for name, row in rows if verdict(row) == kind and (not only or name == START or only.search(name))]

    def counts(self, step: str, only: re.Pattern[str] | None = None) -> collections.Counter[str]:
        kinds = ("passed", "failed", "skipped", "left")
        return collections.Counter({kind: len(self.names(step, kind, only)) for kind in kinds})

    def forget_failures(self, steps: Iterable[str], only: re.Pattern[str]) -> None:
        for step in steps:
            self.step(step)["rows"] |= dict.fromkeys(self.names(step, "failed", only))

    def summary(self) -> str:
        lines = []
        for name, step in self._steps.items():
            counts = ", ".join(f"{count} {kind}" for kind, count in self.counts(name).items() if count)
            lines.append(f"{name}: {'not begun' if self.names(name, 'left') == [START] else counts}")
            for failed in self.names(name, "failed")[:_MOST_LISTED]:
                lines.append(f"  {failed}: {' '.join(step['rows'][failed]['error'].split())[:200]}")
        rows = self._steps.get("benchmark", {}).get("rows", {})
        if measured := {name: row for name, row in rows.items() if verdict(row) == "passed"}:
            lines += ["", report.table(measured)]
        return "\n".join(lines)

    def save(self) -> None:
        content = {"format": FORMAT, "summary": self.summary().splitlines(), "runs": self.runs, "steps": self._steps}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        partial = self.path.with_name(f"{self.path.name}.partial")
        partial.write_text(json.dumps(content, indent=1))
        partial.replace(self.path)
