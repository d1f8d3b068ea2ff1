"""The boxes of elements that one tile or one point uses, and which of them it should keep to itself."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import islpy as isl

from tc.ir import walk
from tc.ir.expr import Tensor
from tc.poly.region import Window
from tc.poly.scop import Access, Scop, union
from tc.poly.tree import Role

_SET = isl.dim_type.set
MOST_REGISTERS = 64  # elements of one tensor that a point keeps


@dataclass(frozen=True)
class Wishes:
    """What a device gains from footprints."""

    tile_bytes: int  # for all of a tile's
    read_only_bytes: int  # for one that the tile does not write
    reads_hull: bool = False  # copying in an element that is not used, while another tile writes it, is harmless


@dataclass(frozen=True)
class Footprint:
    """Accesses to one tensor that may meet, and so must all go to the same copy."""

    accesses: tuple[Access, ...]
    local: Tensor
    start: tuple[isl.Aff, ...]  # in the parameters
    read: isl.Set  # the elements to copy in, and those to copy out; other tiles may be using any others
    written: isl.Set


def choose(
    scop: Scop, points: isl.UnionSet, outer: Mapping[Access, Window], wishes: Wishes, owner: Role
) -> list[Footprint]:
    """`points` are those of one owner, which the parameters pick out. `outer` has the footprints of its tile."""
    if owner == "tiles" and not wishes.tile_bytes:
        return []
    tensors = dict.fromkeys(access.element.tensor for access in scop.accesses)
    found = [f for tensor in tensors for f in _footprints(scop, points, tensor, wishes, owner)]
    found = [f for f in found if len({outer.get(access) for access in f.accesses}) == 1]
    if owner == "points":
        return [footprint for footprint in found if footprint.local.size <= MOST_REGISTERS]
    kept, room = [], wishes.tile_bytes
    for footprint in sorted(found, key=lambda f: (not any(a.is_write for a in f.accesses), f.local.nbytes)):
        if footprint.local.nbytes <= room:
            kept.append(footprint)
            room -= footprint.local.nbytes
    return kept


def _footprints(scop: Scop, points: isl.UnionSet, tensor: Tensor, wishes: Wishes, owner: Role) -> Iterator[Footprint]:
    relations = {
        access: relation
        for access in scop.accesses
        if access.element.tensor is tensor and not (relation := _restricted(scop, access, points)).is_empty()
    }
    is_fresh = tensor in scop.region.fresh
    if (
        not relations
        or any(walk.has_checks(a.element) for a in relations)
        or (is_fresh and _escapes(scop, tensor, points))
    ):
        return
    for group in _groups(relations):
        writes = [access for access in group if access.is_write]
        is_reused = not union(relations[a] for a in group).is_injective() or any(a.ranges for a in group)
        wanted = is_fresh or (is_reused and (owner == "tiles" or bool(writes)))
        elements = _elements([relations[a] for a in group])
        if not wanted or not (box := _box(elements)):
            continue
        local = Tensor(tensor.name, tensor.dtype, tuple(length for _, length in box))
        if not writes and local.nbytes > wishes.read_only_bytes:
            continue
        nothing = elements.subtract(elements)
        # An element that may be left alone is copied out all the same, so it has to come in.
        needed = [relations[a] for a in group if not is_fresh and not (a.is_write and scop.relation(a)[1])]
        lasting = [relations[a] for a in writes if not is_fresh or tensor in scop.region.stored]
        read, written = (_elements(some) if some else nothing for some in (needed, lasting))
        if wishes.reads_hull and not read.is_empty():
            read = isl.Set.from_basic_set(read.remove_divs().simple_hull()).intersect(_inside(tensor, box))
        yield Footprint(tuple(group), local, tuple(start for start, _ in box), read, written)


def _restricted(scop: Scop, access: Access, points: isl.UnionSet) -> isl.Map:
    relation = scop.relation(access)[0]
    return relation.intersect_domain(points.extract_set(scop.domains[access.piece].get_space()))


def _inside(tensor: Tensor, box: Sequence[tuple[isl.Aff, int]]) -> isl.Set:
    """The tensor's elements that lie in the box."""
    elements = isl.Set(f"{{ A[{', '.join(f'0:{length - 1}' for length in tensor.shape)}] }}")
    for n, (start, length) in enumerate(box):
        first = isl.PwAff.from_aff(start).insert_domain(elements.get_space())
        coordinate = isl.PwAff.var_on_domain(isl.LocalSpace.from_space(elements.get_space()), _SET, n)
        elements = elements.intersect(coordinate.ge_set(first)).intersect(
            coordinate.lt_set(first.add_constant_val(length))
        )
    return elements


def _elements(relations: Sequence[isl.Map]) -> isl.Set:
    return functools.reduce(isl.Set.union, (relation.range() for relation in relations)).coalesce()


def _escapes(scop: Scop, tensor: Tensor, points: isl.UnionSet) -> bool:
    """Whether another owner takes part in the life of the elements that this one uses."""
    dependences = scop.dependences_through(tensor).intersect_params(points.params())
    return not dependences.intersect_domain(points).is_equal(dependences.intersect_range(points))


def _groups(relations: Mapping[Access, isl.Map]) -> list[list[Access]]:
    """Accesses that may touch the same element. One node of an expression is one access, whatever its guards."""
    groups: list[tuple[list[Access], isl.Set]] = []
    for access, relation in relations.items():
        members, elements, apart = [access], relation.range(), []
        for others, theirs in groups:
            same = any(a.piece is access.piece and a.element is access.element for a in others)
            if same or not theirs.is_disjoint(relation.range()):
                members, elements = [*others, *members], elements.union(theirs).coalesce()
            else:
                apart.append((others, theirs))
        groups = [*apart, (members, elements)]
    return [members for members, _ in groups]


def _box(elements: isl.Set) -> list[tuple[isl.Aff, int]] | None:
    """For each axis, a start that follows the parameters and a length that does not."""
    box = []
    for n in range(rank := elements.dim(_SET)):
        line = elements.project_out(_SET, n + 1, rank - n - 1).project_out(_SET, 0, n).reset_tuple_id()
        hull = line.remove_divs().simple_hull()
        value = isl.Aff.var_on_domain(isl.LocalSpace.from_space(hull.get_space()), _SET, 0)
        best: tuple[float, isl.Aff | None] = math.inf, None
        for constraint in hull.get_constraints():
            if constraint.is_lower_bound(_SET, 0) or (
                constraint.is_equality() and constraint.involves_dims(_SET, 0, 1)
            ):
                start = constraint.get_bound(_SET, 0).ceil()
                reach = isl.Set.from_basic_set(hull).max_val(value.sub(start))
                if reach.is_int() and int(reach.to_str()) < best[0]:
                    best = int(reach.to_str()), start
        if best[1] is None:
            return None
        box.append((best[1].project_domain_on_params(), int(best[0]) + 1))
    return box
