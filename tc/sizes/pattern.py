"""Which of a template's numbers change, and how they follow one another. A pattern is a guess that each use checks."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tc.sizes.template import Number, Template

MOST_SIZES = 3  # of the arguments, changing independently; each multiplies the classes, and the idle part of a grid
_MOST_SCALARS = 32
_ROUND = 32
_MOST_LAYERS = 8


class Rule(NamedTuple):
    """A number is `factor * scalar + offset`, or with no scalar just `offset`."""

    scalar: int | None
    factor: int
    offset: Number

    def at(self, scalars: Sequence[Number]) -> Number:
        if self.scalar is None:
            return self.offset
        return self.factor * scalars[self.scalar] + self.offset if self[1:] != (1, 0) else scalars[self.scalar]


@dataclass(frozen=True)
class Pattern:
    rules: tuple[Rule, ...]  # for each hole
    sources: tuple[int, ...]  # the hole that each launch scalar is read from

    def scalars(self, template: Template) -> list[Number] | None:
        """Those that give the template's numbers, if any do."""
        scalars = [template.numbers[source] for source in self.sources]
        fits = all(_exactly(r.at(scalars)) == _exactly(n) for r, n in zip(self.rules, template.numbers, strict=True))
        return scalars if fits else None


def _exactly(number: Number) -> Hashable:
    """Keeps -0.0 apart from 0.0, and NaN equal to itself."""
    return number.hex() if isinstance(number, float) else number


def of_one_layer(template: Template, others: Sequence[Sequence[Number]]) -> Sequence[Sequence[Number]]:
    """Without the samples that seem to have other weights, unless there are many: a model has only a few widths.

    A width is a round length of a vector or matrix after the first argument, and is not one of that argument's rows.
    """
    first, *rest = list(template.shapes.values()) or [()]
    ours = template.numbers
    rows = [hole for hole in first[:-1] if hole is not None]
    holes = [hole for shape in rest if len(shape) <= 2 for hole in shape if hole is not None]

    def widths(theirs: Sequence[Number]) -> tuple[Number, ...]:
        changed = (h for h in holes if ours[h] != theirs[h] and ours[h] % _ROUND == theirs[h] % _ROUND == 0)
        return tuple(theirs[h] for h in changed if all((ours[h], theirs[h]) != (ours[r], theirs[r]) for r in rows))

    return [own for own in others if not widths(own)] if len(set(map(widths, others))) <= _MOST_LAYERS else others


def fit(template: Template, others: Sequence[Sequence[Number]]) -> Pattern | None:
    """The pattern with the fewest scalars that gives the template's numbers and the others', if it has few enough."""
    given = {hole for shape in template.shapes.values() for hole in shape}
    columns = list(zip(template.numbers, *others, strict=True))
    found: dict[Hashable, Rule] = {}
    sources: list[int] = []
    rules = []
    for hole, column in enumerate(columns):
        dtype = template.holes[hole][1]
        key = dtype.is_float and dtype, *map(_exactly, column)
        if key not in found:
            bases = [(n, columns[source]) for n, source in enumerate(sources) if isinstance(columns[source][0], int)]
            if len(set(key[1:])) == 1:
                found[key] = Rule(None, 0, column[0])
            elif not dtype.is_float and (rule := _following(column, bases, hole in given)):
                found[key] = rule
            else:
                found[key] = Rule(len(sources), 1, 0)
                sources.append(hole)
        rules.append(found[key])
    few = 0 < len(given.intersection(sources)) <= MOST_SIZES and len(sources) <= _MOST_SCALARS
    return Pattern(tuple(rules), tuple(sources)) if few else None


def _following(column: Sequence[Number], bases: Sequence[tuple[int, Sequence[Number]]], is_given: bool) -> Rule | None:
    """Any two points lie on a line, so one argument's length is taken to follow another's only at a fixed distance."""
    rules = []
    for scalar, base in bases:
        other = next(n for n, value in enumerate(base) if value != base[0])
        factor = int((column[other] - column[0]) // (base[other] - base[0]))
        rule = Rule(scalar, factor, column[0] - factor * base[0])
        if all(factor * x + rule.offset == y for x, y in zip(base, column)) and (factor == 1 or not is_given):
            rules.append(rule)
    return min(rules, key=lambda rule: abs(rule.offset), default=None)


def class_of(value: int) -> tuple[int, int]:
    """The least and greatest values that are compiled for together with this one."""
    if value < 0:
        least, most = class_of(-value)
        return -most, -least
    least, most = 0, 32
    while value > most:
        least, most = most + 1, most * (8 if most < 256 else 4)
    return least, most
