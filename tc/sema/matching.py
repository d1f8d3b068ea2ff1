"""Pairs the arguments of a call with the callee's parameters."""

from collections.abc import Callable, Sequence

from tc.diagnostics import Error, Span
from tc.sema.definitions import Definition
from tc.sema.wording import count, listed, suggestion
from tc.syntax import tree

Complaint = Callable[[Span, str], Error]


def match(callee: Definition, call: Span, items: Sequence[tree.Node], error: Complaint) -> dict[str, tree.Node]:
    """Each argument by its parameter's name, in the order written. Those left to their defaults are absent."""
    names = [parameter.name for parameter in callee.parameters]
    signature = f"{callee.name}({listed(names)})"
    given: dict[str, tree.Node] = {}
    named = False
    for n, item in enumerate(items):
        if isinstance(item, tree.Named):
            named, name, value = True, item.name.id, item.value
            if name not in names:
                raise error(item.span, f"{signature} has no parameter `{name}`{suggestion(name, names)}")
            if name in given:
                raise error(item.span, f"the parameter `{name}` of {signature} is given twice")
        elif named:
            raise error(item.span, f"this argument of {signature} follows a named one, so it needs its name too")
        elif n >= len(names):
            raise error(item.span, f"{signature} takes {count(len(names), 'argument')}, not {len(items)}")
        else:
            name, value = names[n], item
        given[name] = value
    missing = [f"`{p.name}`" for p in callee.parameters if p.name not in given and not p.has_default]
    if missing:
        raise error(call, f"this call of {signature} has no argument for {listed(missing)}")
    return given


def check_results(callee: Definition, call: Span, targets: int | None, error: Complaint) -> None:
    """`targets` is `None` for a call inside an expression."""
    name, results = callee.name, callee.results
    if len(results) == (1 if targets is None else targets):
        if targets is None and any(parameter.inout for parameter in callee.parameters):
            raise error(call, f"{name} has an `inout` parameter, so its call must be a whole statement")
        return
    if not results:
        raise error(call, f"{name} has no results, so call it as a statement of its own: `{name}(...)`")
    problem = "cannot be used inside an expression" if targets is None else f"needs as many targets, not {targets}"
    remedy = f"write `{listed(results)} = {name}(...)`, with `_` for any that is not wanted"
    raise error(call, f"{name} has {count(len(results), 'result')}, so it {problem}; {remedy}")
