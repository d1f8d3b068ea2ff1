"""The benchmark's rows as a table and a chart."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

Rows = Mapping[str, Mapping[str, Any]]

HEADINGS = ["workload", "tc µs", "eager µs", "compiled µs", "vs eager", "vs best", "of copy", "of roofline"]
HEADINGS += ["tc MB", "eager MB", "compiled MB", "tc wall µs", "eager wall µs", "tc cold s", "compiled cold s"]


def speedups(row: Mapping[str, Any]) -> tuple[float, float]:
    """Over eager, and over the better of eager and `torch.compile`."""
    times = row["kernel"]
    return times["eager"] / times["tc"], min(times["eager"], times.get("compiled", times["eager"])) / times["tc"]


def _number(value: float | None, scale: float = 1) -> str:
    return "-" if value is None else f"{value * scale:,.0f}" if value * scale >= 100 else f"{value * scale:.3g}"


def line(name: str, row: Mapping[str, Any]) -> str:
    if "error" in row:
        return f"| {name} | FAILED: {' '.join(row['error'].split())[:200].replace('|', '/')} |"
    times = row["kernel"]
    cells = [
        name,
        *(_number(times.get(who), 1e6) for who in ("tc", "eager", "compiled")),
        *(f"{ratio:.2f}" for ratio in speedups(row)),
        f"{row['copy'] / times['tc']:.0%}" if row["kind"] in ("memory", "stencil") else "-",
        f"{row['roofline'] / times['tc']:.0%}" if row["kind"] not in ("small", "streaming", "special") else "-",
        *(_number(row.get("memory", {}).get(who), 1e-6) for who in ("tc", "eager", "compiled")),
        *(_number(row["wall"][who], 1e6) for who in ("tc", "eager")),
        *(_number(row["first_call"].get(who)) for who in ("tc", "compiled")),
    ]
    return f"| {' | '.join(cells)} |"


def _summary(ratios: Sequence[float]) -> str:
    mean, median = statistics.geometric_mean(ratios), statistics.median(ratios)
    return f"geometric mean {mean:.2f}, median {median:.2f}, worst {min(ratios):.2f}"


def table(rows: Rows) -> str:
    lines = [f"| {' | '.join(HEADINGS)} |", "|---" + "|--:" * (len(HEADINGS) - 1) + "|"]
    lines += [*(line(name, row) for name, row in rows.items()), ""]
    measured = {name: row for name, row in rows.items() if "error" not in row}
    untuned = [row for row in measured.values() if row["kind"] != "wgmma"]
    forward = [row for row in untuned if row["kind"] not in ("training", "streaming", "special")]
    groups = {"all": untuned, "float, forward": [r for r in forward if r["dtype"] == "torch.float32"]}
    groups |= {
        kind: [r for r in measured.values() if r["kind"] == kind]
        for kind in sorted({r["kind"] for r in measured.values()})
    }
    for label, members in groups.items():
        if members:
            eager, best = map(_summary, zip(*map(speedups, members)))
            lines.append(f"- {label} ({len(members)}): times eager, {eager}; times the best, {best}.")
    for name, row in measured.items():
        if numpy := row["kernel"].get("numpy"):
            lines.append(f"- NumPy takes {_number(numpy, 1e6)} µs on {name}.")
        lines += [f"- {who} failed on {name}: {' '.join(why.split())}" for who, why in row["failed"].items()]
    return "\n".join(lines) + "\n"


def chart(rows: Rows, path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import, and the measuring process has no use for it

    measured = {name: row for name, row in rows.items() if "error" not in row}
    figure = Figure(figsize=(8, 1.2 + 0.2 * len(measured)), layout="constrained")
    axes = figure.subplots()
    for shift, who, label in ((-0.2, "eager", "PyTorch eager"), (0.2, "compiled", "torch.compile")):
        bars = {
            n + shift: r["kernel"][who] / r["kernel"]["tc"]
            for n, r in enumerate(measured.values())
            if who in r["kernel"]
        }
        axes.barh(list(bars), [ratio - 1 for ratio in bars.values()], 0.4, left=1, label=f"over {label}")
    axes.set_yticks(range(len(measured)), list(measured))
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.set(xlabel="times faster", title=f"tc on {next(iter(measured.values()))['device']}")
    axes.legend()
    figure.savefig(path, dpi=120)
