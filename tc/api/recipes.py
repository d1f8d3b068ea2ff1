"""A unit as plain data that holds its source, from which another process makes it again."""

from __future__ import annotations

from typing import Any

from tc.api.autocast import Autocast
from tc.api.gradients import Gradient, Tangent
from tc.api.variants import Mapped, Selected
from tc.ir.dtypes import DType
from tc.pipeline import front

_TRANSFORMS = {"grad": Gradient, "jvp": Tangent, "vmap": Mapped, "results": Selected}


def recipe_of(unit: front.Unit) -> dict[str, Any]:
    if isinstance(unit, front.Def):
        cast = {"autocast": unit.dtype.value} if isinstance(unit, Autocast) else {}
        return {"def": unit.name, "script": unit.script.recipe, **cast}
    (name,) = (name for name, kind in _TRANSFORMS.items() if type(unit) is kind)
    primal, setting = (vars(unit)[field] for field in getattr(unit, "__match_args__", ()))
    return {"transform": name, "of": recipe_of(primal), "with": setting}


def unit_of(recipe: dict[str, Any]) -> front.Unit:
    if "def" in recipe:
        script = front.script_of(recipe["script"])
        if "autocast" in recipe:
            return Autocast(script, recipe["def"], DType(recipe["autocast"]))
        return front.Def(script, recipe["def"])
    setting = None if recipe["with"] is None else tuple(recipe["with"])
    unit: front.Unit = _TRANSFORMS[recipe["transform"]](unit_of(recipe["of"]), setting)
    return unit
