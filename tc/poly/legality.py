"""Checks a marked schedule tree against the dependences, sharing nothing with the code that built it."""

from __future__ import annotations

from collections.abc import Sequence

import islpy as isl

from tc.poly.scheduler import NODE
from tc.poly.scop import Scop


def verify(scop: Scop, schedules: Sequence[isl.Schedule]) -> None:
    """The schedules run one after another. Raises `AssertionError` if a point is lost or a dependence is broken."""
    domains = [schedule.get_domain() for schedule in schedules]
    _require(_partitions(domains, scop.domain(scop.names)), "the schedule does not run each point once")
    for schedule, inside in zip(schedules, _in_order(scop.dependences, domains)):
        _visit(schedule.get_root().child(0), inside, parallel=False)


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise AssertionError(fault)


def _partitions(parts: Sequence[isl.UnionSet], whole: isl.UnionSet) -> bool:
    for part in parts:
        if not part.is_subset(whole):
            return False
        whole = whole.subtract(part)
    return bool(whole.is_empty())


def _in_order(dependences: isl.UnionMap, parts: Sequence[isl.UnionSet], any_order: bool = False) -> list[isl.UnionMap]:
    """The dependences inside each part."""
    for n, part in enumerate(parts):
        for other in (*parts[:n], *(parts[n + 1 :] if any_order else ())):
            broken = dependences.intersect_domain(part).intersect_range(other)
            _require(broken.is_empty(), f"a sequence runs the dependences {broken} backwards")
    return [dependences.intersect_domain(part).intersect_range(part) for part in parts]


def _visit(node: isl.ScheduleNode, dependences: isl.UnionMap, parallel: bool) -> None:
    """`dependences` are those that nothing above the node has ordered."""
    kind = node.get_type()
    if kind == NODE.mark:
        _visit(node.child(0), dependences, node.mark_get_id().get_name() in ("tiles", "points"))
    elif kind == NODE.band:
        schedule = node.band_get_partial_schedule()
        backwards = dependences.lex_gt_at_multi_union_pw_aff(schedule)
        _require(backwards.is_empty(), f"the band {schedule} runs the dependences {backwards} backwards")
        if parallel:
            across = dependences.lex_lt_at_multi_union_pw_aff(schedule)
            _require(across.is_empty(), f"the parallel band {schedule} carries the dependences {across}")
        _visit(node.child(0), dependences.eq_at_multi_union_pw_aff(schedule), parallel=False)
    elif kind == NODE.leaf:
        _require(dependences.is_empty(), f"nothing orders the dependences {dependences}")
    else:
        children = [node.child(n) for n in range(node.n_children())]
        parts = [child.filter_get_filter() for child in children]
        for child, inside in zip(children, _in_order(dependences, parts, any_order=kind == NODE.set)):
            _visit(child.child(0), inside, parallel=False)
