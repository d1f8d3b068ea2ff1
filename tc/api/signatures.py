"""How a `Function` shows itself to `inspect`, `help` and notebooks."""

from __future__ import annotations

import ast
import keyword
from inspect import Parameter, Signature
from typing import Any

from tc.api.gradients import Derivative
from tc.pipeline import front
from tc.syntax import tree

_KEYWORDS = {"backend": None, "outputs": None, "options": None, "unchecked": False}


class _Text(str):
    """TC's own words, which print with no quotes."""

    def __repr__(self) -> str:
        return str(self)


def _default(parameter: front.Parameter) -> Any:
    if not isinstance(parameter, tree.Parameter) or parameter.default is None:
        return _Text("...")
    try:
        return ast.literal_eval(parameter.default.span.text.capitalize())
    except (ValueError, SyntaxError):
        return _Text(parameter.default.span.text)


def signature_of(unit: front.Unit) -> Signature:
    """Python wants defaults last. A name that it reserves, or that a call does, can be passed only by position."""
    own = unit.parameters
    reserved = max((n for n, p in enumerate(own) if keyword.iskeyword(p.name) or p.name in _KEYWORDS), default=-1)
    required = max((n for n, p in enumerate(own) if not p.has_default), default=-1)
    parameters = []
    for n, p in enumerate(own):
        declared = (
            ("inout " * p.inout + (p.type.span.text if p.type else "def")) if isinstance(p, tree.Parameter) else ""
        )
        kind = Parameter.POSITIONAL_ONLY if n <= reserved else Parameter.POSITIONAL_OR_KEYWORD
        default, annotation = _default(p) if n > required else Parameter.empty, _Text(declared) or Parameter.empty
        parameters.append(Parameter(p.name + "_" * (p.name in _KEYWORDS), kind, default=default, annotation=annotation))
    parameters += (Parameter(name, Parameter.KEYWORD_ONLY, default=value) for name, value in _KEYWORDS.items())
    return Signature(parameters, return_annotation=_Text(f"({', '.join(unit.results)})"))


def source_of(unit: front.Unit) -> str:
    if isinstance(unit, Derivative):
        return f"# The {unit.method} of:\n{source_of(unit.primal)}"
    assert isinstance(unit, front.Def)
    return "".join(f"# {line}\n" for line in unit.doc.splitlines()) + unit.definition.text
