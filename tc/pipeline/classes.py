"""Plans that serve a class of sizes. See docs/compiler/classes.md.

Every size is checked and flattened exactly, so its errors and warnings are its own. What a class spares it is the
rest: rewriting, scheduling, and the C or CUDA compiler.
"""

from __future__ import annotations

import itertools
import os
import pickle
from collections.abc import Iterator, Sequence

from tc.diagnostics import ArgumentError, InternalError, NeedsExactSizes
from tc.ir import pairing
from tc.ir.program import Program
from tc.options import Cpu, Gpu, Options
from tc.pipeline import front, plans, scratch
from tc.pipeline.complex_plans import layouts_of_pairs, with_complex_buffers
from tc.pipeline.guards import disabled, running
from tc.pipeline.plans import Checked, Planned, Signature
from tc.runtime import cache
from tc.sizes.call import Call, General
from tc.sizes.pattern import Pattern, fit, of_one_layer
from tc.sizes.template import Number, Template

_MOST_UNREAD = 4
_MOST_SAMPLES = 16  # of one template
_MOST_TEMPLATES = 256
_MOST_PATTERNS = 64  # on disk for one def; a later one serves only a process that finds it again


def are_on() -> bool:
    return os.environ.get("TC_EXACT_SIZES", "0") in ("", "0")


def plan(unit: front.Unit, signature: Signature, target: Gpu | Cpu, options: Options) -> Planned:
    """For exact sizes, unless this process has seen them change or a class that holds them has been compiled."""
    if not are_on():
        return plans.plan(unit, signature, target, options)
    family = Family(unit, target, options)
    found = plans.plan(unit, signature, target, options, family.shared)
    if not found.plan.values:
        unread = unit.script.unread.setdefault(unit.name, [])
        unread.append((unit, signature.keeping(found.constants | found.read)))
        del unread[:-_MOST_UNREAD]
    return found


def general(unit: front.Unit, signature: Signature, target: Gpu | Cpu, options: Options) -> Planned:
    """The class's plan even where an exact one is at hand."""
    return Family(unit, target, options, declared=True).plan(signature)


class Family:
    """The classes of one def, for one target. If the sizes that change were `declared`, none is taken for a width."""

    def __init__(self, unit: front.Unit, target: Gpu | Cpu, options: Options, declared: bool = False) -> None:
        self.unit, self.target, self.options, self.declared = unit, target, options, declared
        self._key = [plans.compiler_digest(), unit.script.key, unit.name, repr((target, options, disabled()))]

    def plan(self, signature: Signature) -> Planned:
        checked = plans.check(self.unit, signature)
        found = self.shared(signature, checked, front.flatten(checked.program))
        return found or plans.plan(self.unit, signature, self.target, self.options)

    def observe(self, flat: Program) -> tuple[Template, Sequence[Sequence[Number]]]:
        """Its template, and the other numbers that this process has seen in that."""
        with running("comparing sizes", self.unit.name):
            template = Template(pairing.for_kernels(flat))
            samples = self.unit.script.samples.setdefault(template.digest, {})
            own = repr(template.numbers)
            samples[own] = template.numbers
            for old in list(samples)[1 : -_MOST_SAMPLES + 1]:
                del samples[old]
            for old in list(self.unit.script.samples)[:-_MOST_TEMPLATES]:
                del self.unit.script.samples[old]
            return template, [numbers for key, numbers in samples.items() if key != own]

    def shared(self, signature: Signature, checked: Checked, flat: Program) -> Planned | None:
        script, stored = self.unit.script, list(self._stored())
        if not stored and self.unit.name not in script.unread and not script.samples:
            return None  # a first call takes no template apart
        for unit, earlier in script.unread.pop(self.unit.name, ()):
            self.observe(front.flatten(plans.check(unit, earlier).program))
        template, others = self.observe(flat)
        known = [pattern for digest, pattern in stored if digest == template.digest]
        layouts = layouts_of_pairs(flat, signature.layouts)
        calls = (Call.of(template, pattern, layouts) for pattern in known)
        found = next(((c, made) for c in calls if c and (made := cache.find(self._class_key(c), ".class"))), None)
        if found is None:
            others = others if self.declared else of_one_layer(template, others)
            pattern = (fit(template, others) or fit(template, others[-1:])) if others else None
            call = pattern and Call.of(template, pattern, layouts)
            if not call:
                return None
            if pattern not in known:
                self._store(template.digest, call.pattern)
            found = call, cache.data(self._class_key(call), ".class", lambda: pickle.dumps(self._compile(call)))
        general = pickle.loads(found[1])
        bound = general and found[0].bound(general)
        if not bound or scratch.is_over(bound, self.options):  # only exact sizes are run in pieces
            return None
        return Planned(checked.constants, checked.read, checked.warnings, with_complex_buffers(bound, flat))

    def _class_key(self, call: Call) -> list[str]:
        return [*self._key, call.key]

    def _stored(self) -> Iterator[tuple[str, Pattern]]:
        entries = (cache.find([*self._key, str(n)], ".pattern") for n in range(_MOST_PATTERNS))
        return (pickle.loads(entry) for entry in itertools.takewhile(bool, entries) if entry)

    def _store(self, digest: str, pattern: Pattern) -> None:
        """In the first free place, since an entry of the cache never changes."""
        content = pickle.dumps((digest, pattern))
        for n in range(_MOST_PATTERNS):
            if cache.data([*self._key, str(n)], ".pattern", lambda: content) == content:
                return

    def _compile(self, call: Call) -> General | None:
        try:
            with running("code generation", self.unit.name):
                from tc.pipeline import back

                general = back.compile_class(call, self.target, self.options)
        except (NeedsExactSizes, ArgumentError):  # options may suit the exact sizes alone
            return None
        except InternalError:
            if os.environ.get("TC_VERIFY"):
                raise
            return None
        # Whether a kernel is slow enough to warn of is for the exact sizes to say.
        return None if general.plan.warnings else general
