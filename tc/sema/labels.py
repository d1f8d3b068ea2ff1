"""Labelled calls: which label and first coordinate each axis of a result gets."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tc.sema.context import Frame, Instance
from tc.sema.nodes import TK_CALL, Index
from tc.sema.values import Array, Tie
from tc.sema.wording import listed, shown
from tc.syntax import tree


def bare_indices(items: Sequence[tree.Node]) -> tuple[str, ...] | None:
    """The names of the items, if they are distinct bare indices."""
    names = tuple(item.name for item in items if isinstance(item, Index))
    return names if len(set(names)) == len(items) else None


def whole_form(node: TK_CALL, arguments: Mapping[str, Array], instance: Instance) -> str:
    names = [arguments[p.name].name if p.name in arguments else "..." for p in instance.program.parameters]
    return f"pass whole tensors instead, as in `{node.name}({listed(names)})`, and subscript the result"


def label_results(
    frame: Frame, node: TK_CALL, instance: Instance, arguments: Mapping[str, Array], results: Sequence[Array]
) -> tuple[list[Array], set[str]]:
    """The results with their labels, and the labels that the call consumes."""

    def refuse(problem: str) -> Exception:
        return frame.error(node.span, f"{problem}; {whole_form(node, arguments, instance)}")

    classes: dict[Tie, tuple[str, int, str]] = {}  # the label, the first coordinate, and the argument they came from
    for parameter, array in arguments.items():
        for label, own, formal in zip(array.labels or (), array.axes, instance.parameters[parameter].axes):
            first, start, source = classes.setdefault(formal.tie.root, (label, own.start, array.name))
            tied = f"{node.name} ties axis `{shown(first)}` of `{source}` to axis `{shown(label)}` of `{array.name}`"
            if first != label:
                raise refuse(f"{tied}, so they must have the same label")
            if start != own.start:
                problem = f"{tied}, but their first coordinates are {start} and {own.start}"
                raise frame.misfit(node.span, f"{problem}; {whole_form(node, arguments, instance)}")
    labels = {label for label, _, _ in classes.values()}
    for label in sorted(labels & results[0].uses.indices if results else ()):
        raise refuse(f"`{shown(label)}` labels an argument of {node.name}, and also maps the same call")
    labelled = []
    for result, formal_result in zip(results, instance.results):
        names, axes = [], []
        for number, (own, formal) in enumerate(zip(result.axes, formal_result.axes)):
            which = f"the result `{formal_result.name}` of {node.name}"
            if formal.tie.root not in classes:
                raise refuse(f"axis {number} of {which} is tied to no labelled axis, so it has no label")
            label, start, _ = classes[formal.tie.root]
            if label in names:
                raise refuse(f"two axes of {which} would both have the label `{shown(label)}`")
            names.append(label)
            axes.append(replace(own, start=start + formal.start))
        labelled.append(replace(result, axes=tuple(axes), labels=tuple(names)))
    return labelled, labels.difference(*[result.labels or () for result in labelled])
