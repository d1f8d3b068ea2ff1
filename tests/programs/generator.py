"""Random valid programs, with arguments. `programs()` is the hypothesis strategy, and `generate` repeats one draw."""

import itertools
import math
import random
import re
from dataclasses import dataclass, field, replace

import numpy as np
from hypothesis import strategies

from tc.ir.dtypes import DType
from tests.programs.terms import FLOATS, INTEGERS, UNSIGNED, Index, Tensor, Term, Terms, access, points

LIBRARY = """
SEED = 1 << 40
QUARTER = pi / 2
def product<T>(T(M, K) A, T(K, N) B) -> (C) { C(m, n) +=! A(m, k) * B(k, n) }
def ramp<T>(T(...) X) -> (Y) { Y(...) = T(max(X(...), 0)) }
def twice<T>(T x, def g) -> (y) { y = T(g(g(x) - T(1))) }
def spread<T>(T(..., N) X) -> (Y) {
    top(...) max=! X(..., n)
    total(...) +=! exp(X(..., n) - top(...))
    Y(..., n) = exp(X(..., n) - top(...)) / total(...)
}
"""
NUMPY = {str(dtype): dtype for dtype in DType}
LIMIT = 30_000  # below the largest half
MOST_POINTS = 300_000


@dataclass(frozen=True)
class Argument:
    dtype: str
    shape: tuple
    low: float
    high: float
    whole: bool
    layout: str

    def make(self, rng):
        draw = rng.integers if self.whole else rng.uniform
        values = np.asarray(draw(self.low, self.high, self.shape)).astype(NUMPY[self.dtype].numpy)
        if not self.shape or self.layout == "dense":
            return values
        if self.layout == "transposed":
            return np.asfortranarray(values)
        length = self.shape[-1]
        room = np.zeros((*self.shape[:-1], 2 * length + 1), values.dtype)
        cut = {"offset": slice(1, length + 1), "stepped": slice(1, None, 2), "reversed": slice(length, 0, -1)}
        room[..., cut[self.layout]] = values
        return room[..., cut[self.layout]]


@dataclass(frozen=True)
class Generated:
    """The def to call is `main`. `tolerance` is relative to the largest element, and 0 if all must agree exactly."""

    seed: int
    size: int
    source: str = field(repr=False)
    recipes: tuple = field(repr=False)
    tolerance: float = field(repr=False)

    def arguments(self):
        """New arrays each time, with the same contents and layouts."""
        rng = np.random.default_rng(self.seed)
        return [recipe.make(rng) if isinstance(recipe, Argument) else recipe for recipe in self.recipes]


def programs(differentiable=False):
    """Differentiable ones are smooth, in `double`, and have no `inout` parameter."""
    return strategies.builds(
        generate, strategies.integers(0, 2**32), strategies.integers(1, 7), strategies.just(differentiable)
    )


def generate(seed, size, differentiable=False):
    """A smaller `size` gives the first statements of the same program."""
    unit = Unit(random.Random(seed), differentiable)
    body = Body(unit, is_entry=True)
    for _ in range(unit.random.randint(1, 3)):
        body.input()
    for _ in range(size):
        body.statement()
    body.finish("main", unit.random.randint(1, 3))
    tolerance = 0 if unit.exact else 1e-10 if unit.types == ["double"] else 2e-3
    return Generated(seed, size, "".join(unit.defs) + LIBRARY, tuple(body.recipes), tolerance)


class Unit:
    """What the defs of one program share."""

    def __init__(self, rng, differentiable):
        self.random, self.differentiable = rng, differentiable
        self.exact = not differentiable and rng.random() < 0.8
        self.types = ["double" if differentiable else rng.choice(["float", "double"])]
        if self.exact:
            self.types = rng.choice([["float"], [rng.choice(FLOATS)], FLOATS + INTEGERS + ["bool"]])
        big = not differentiable and rng.random() < 0.25
        pool = [16, 32, 33, 64, 67, 128, 130, 256, 1024, 2051] if big else [0, 1, 1, 2, 2, 3, 3, 4, 5, 5, 7, 8, 11, 13]
        self.extents = [rng.choice(pool) for _ in range(3)] + [rng.choice([2, 3, 4])]
        self.defs = []
        self.serials = itertools.count()


class Body:
    """One def as it is written."""

    is_ragged = False  # the statement has a range read from data, by which the compiler may refuse to map a call

    def __init__(self, unit, is_entry=False, depth=0, budget=MOST_POINTS):
        self.unit, self.random, self.is_entry, self.depth, self.budget = unit, unit.random, is_entry, depth, budget
        self.parameters, self.recipes, self.lines, self.tensors, self.counters = [], [], [], [], []
        self.made, self.loops = [], 0
        self.serials = itertools.count()  # so that a callee's names are also its caller's

    def chance(self, probability):
        return self.random.random() < probability

    def name(self, stem):
        return f"{stem}{next(self.serials)}"

    def say(self, line):
        self.is_ragged = False
        self.lines.append("    " * (1 + self.loops) + line)

    def shape(self):
        shape = [self.random.choice(self.unit.extents) for _ in range(self.random.choice([0, 1, 1, 2, 2, 2, 3]))]
        if self.tensors and self.chance(0.6):
            shape = list(self.random.choice(self.tensors).shape)
            shape = shape[::-1] if self.chance(0.2) else shape
        while math.prod(max(1, n) for n in shape) > min(self.budget, 70_000):
            shape.pop(0)
        return tuple(shape)

    def declare(self, tensor):
        sizes = [str(n) if self.chance(0.3) else f"N{n}" for n in tensor.shape]
        self.parameters.append(f"{'inout ' * tensor.writable}{access(tensor.dtype, sizes)} {tensor.name}")
        return tensor

    def layout(self):
        return self.random.choice(["dense"] * 8 + ["transposed", "offset", "stepped", "reversed"])

    def input(self, inout=False):
        dtype, shape = self.random.choice(self.unit.types), self.shape()
        inout = (inout or self.chance(0.2)) and not self.unit.differentiable and bool(shape)
        low, high = (0, 2) if dtype == "bool" else (0, 4) if dtype in UNSIGNED else (-3, 4)
        low, high = (low, high) if self.unit.exact else (-1, 1)
        self.tensors.append(self.declare(Tensor(self.name("X"), dtype, shape, max(-low, high - 1), inout)))
        self.recipes.append(Argument(dtype, shape, low, high, self.unit.exact, self.layout()))

    def positions(self, shape, extent, dtypes=("int32", "int64")):
        """A new parameter whose elements are in `0:extent`."""
        tensor = self.declare(Tensor(self.name("P"), self.random.choice(dtypes), shape, extent))
        self.recipes.append(Argument(tensor.dtype, shape, 0, extent, True, self.layout()))
        return tensor.name

    def counter(self, extent):
        """An integer in `0:extent`: a loop variable or a scalar passed at launch, if there can be one."""
        fitting = [counter.name for counter in self.counters if counter.extent <= extent]
        if fitting and self.chance(0.8):
            return self.random.choice(fitting)
        value = self.random.randrange(extent)
        if not self.is_entry or self.chance(0.3):
            return str(value)
        self.parameters.append(f"int {(name := self.name('n'))}")
        self.recipes.append(value)
        return name

    def finish(self, name, count):
        if not self.made:
            self.map()
        others = self.random.sample(self.made[:-1], min(count - 1, len(self.made) - 1))
        results = [self.made[-1], *others]
        self.close(name, results)
        return results

    def close(self, name, results):
        head = f"def {name}({', '.join(self.parameters)}) -> ({', '.join(t.name for t in results)}) {{"
        self.unit.defs.append("\n".join([head, *self.lines, "}\n"]))

    def add(self, dtype, shape, bound, name=None):
        tensor = Tensor(name or self.name("T"), dtype, tuple(shape), UNSIGNED.get(dtype, bound), writable=True)
        self.tensors.append(tensor)
        self.made += [] if self.loops else [tensor]
        return tensor

    def statement(self):
        kinds = [self.map] * 3 + [self.reduce] * 3 + [self.update] * 2 + [self.call] * 2
        kinds += [self.scatter, self.loop, self.library, self.inout_call, self.ragged, self.sort, self.stored_as]
        before = len(self.lines)
        while len(self.lines) == before:
            self.random.choice(kinds)()

    def arithmetic(self, dtype=None):
        """A type to compute in, for storing as `dtype`."""
        dtype = dtype or self.random.choice(self.unit.types)
        return dtype if dtype in FLOATS or dtype == "int64" else "int32"

    def value(self, terms, dtype, limit):
        term = terms.term(self.arithmetic(dtype), self.random.randint(0, 2), limit)
        return term if dtype == self.arithmetic(dtype) else Term(f"{dtype}({term.text})", term.bound)

    def where(self, terms, text, *clauses):
        # A term that gave an index its range may since have been dropped from the statement's `text`.
        inferred = {i for i in terms.inferred if re.search(rf"[( ]{i.name}[,)]", text)}
        needed = [i for i in terms.indices if i in terms.explicit or i not in inferred or self.chance(0.2)]
        clauses = [
            *(f"{i.name} in 0:{i.extent}" for i in needed if i.name not in dict(clauses)),
            *map(" in ".join, clauses),
        ]
        return f" where {', '.join(clauses)}" if clauses else ""

    def map(self, shape=None, dtype=None):
        shape, dtype = self.shape() if shape is None else shape, dtype or self.random.choice(self.unit.types)
        terms = Terms(self, indices_for(shape))
        value = self.value(terms, dtype, LIMIT)
        tensor = self.add(dtype, shape, value.bound)
        self.say(f"{access(tensor.name, names(terms.indices))} = {value.text}{self.where(terms, value.text)}")
        return tensor

    def negated(self, source):
        tensor, indices = self.add(source.dtype, source.shape, source.bound), names(indices_for(source.shape))
        self.say(f"{access(tensor.name, indices)} = {source.dtype}(-{access(source.name, indices)})")
        return tensor

    def varying(self, index, outer, from_data=0.4):
        """Bounds within the index's range."""
        n = index.extent
        choices = [f"{self.random.randint(0, n)}:{n}", f"0:{self.counter(n + 1)}"]
        for i in names(outer):
            choices += [f"0:min({i} + 1, {n})", f"max(0, {i} - 1):min({n}, {i} + 2)"]
        if outer and self.is_entry and self.chance(from_data):
            lo, hi = (self.positions((outer[0].extent,), n + 1, ["int32"]) for _ in range(2))
            self.is_ragged = True
            return f"{lo}({outer[0].name}):{hi}({outer[0].name})"
        return self.random.choice(choices)

    def reduce(self):
        dtype, source = self.arithmetic(), self.random.choice(self.tensors)
        extents = [*source.shape, *[self.random.choice(self.unit.extents)] * (self.chance(0.5) or not source.shape)]
        indices = indices_for(extents)
        inner = self.random.sample(indices, self.random.choice([1, 1, 1, min(2, len(indices))]))
        outer = [index for index in indices if index not in inner]
        if points(indices) > self.budget or points(inner) > 3000:
            return
        op = self.random.choice(["+="] * 5 + ["max=", "min="] + ["*=", "argmax=", "argmin="] * self.unit.exact)
        op = "+=" if op.startswith("arg") and len(inner) > 1 else op
        terms, clauses = Terms(self, indices), []
        if self.chance(0.25):
            clauses = [(inner[-1].name, self.varying(inner[-1], outer))]
            terms.explicit.update(indices)
        limit = LIMIT / points(inner) if self.unit.exact else 4
        if op == "+=" and self.chance(0.5):
            factors = [terms.tamed(terms.load(dtype, t), math.sqrt(limit), dtype) for t in (source, None)]
            value = Term(" * ".join(f.text for f in factors), factors[0].bound * factors[1].bound)
        else:
            value = self.value(terms, dtype, limit)
        bound = value.bound * points(inner) if op == "+=" else value.bound
        shape = [index.extent for index in outer]
        if op == "*=":
            value, bound = Term(f"{dtype}({value.text} > 0 ? 1 : -1)", 1), 1
        if op in ("max=", "min=") and (clauses or not all(extents)):  # the identity has no bound
            tensor = self.map(tuple(shape), dtype)
            tensor.bound = max(tensor.bound, bound)
            terms.explicit.update(indices)
        else:
            tensor = self.add("int32", shape, points(inner)) if op.startswith("arg") else self.add(dtype, shape, bound)
            op += "!"
        self.say(f"{access(tensor.name, names(outer))} {op} {value.text}{self.where(terms, value.text, *clauses)}")

    def writable(self):
        found = [t for t in self.tensors if t.writable and t.dtype != "bool"]
        return self.random.choice(found) if found else None

    def written(self, tensor, bound):
        """Notes the new bound, and brings the tensor back within what it may have."""
        tensor.bound = UNSIGNED.get(tensor.dtype, max(tensor.bound, bound))
        if tensor.dtype not in UNSIGNED and tensor.bound > (tensor.cap or LIMIT):
            element = access(tensor.name, names(indices_for(tensor.shape)))
            tamed = Terms(self, []).tamed(Term(element, math.inf), 0, tensor.dtype)
            self.say(f"{element} = {tamed.text}")
            tensor.bound = tensor.cap or tamed.bound

    def update(self, tensor=None):
        if not (tensor := tensor or self.writable()) or points(indices_for(tensor.shape)) > self.budget:
            return
        indices, subscripts = [], []
        for i, extent in zip("ijklmpq", tensor.shape):
            length = self.random.randint(0, extent)
            forms = [(i, extent)] * 4 + [(f"{extent - 1} - {i}", length), (f"2 * {i}", (extent + 1) // 2)]
            if extent and self.chance(0.6):
                at = self.counter(extent) if self.chance(0.6) else None
                forms = [(at, None) if at else (f"{i} + {self.counter(extent - length + 1)}", length)]
            subscript, length = self.random.choice(forms)
            subscripts.append(subscript)
            indices += [] if length is None else [Index(i, length)]
        terms = Terms(self, indices, explicit=set(indices))
        value = self.value(terms, tensor.dtype, tensor.cap or LIMIT / 2)
        op = self.random.choice(["=", "=", "=", "+=", "max="])
        self.say(f"{access(tensor.name, subscripts)} {op} {value.text}{self.where(terms, value.text)}")
        self.written(tensor, value.bound + tensor.bound * (op == "+="))

    def scatter(self):
        indices = indices_for(self.shape())
        tensor, terms, conditions = self.writable(), Terms(self, indices, explicit=set(indices)), []
        if not tensor or points(indices) > 3000:
            return
        subscripts = terms.subscripts(tensor.shape, conditions)
        if subscripts and not conditions:
            value = self.value(terms, tensor.dtype, LIMIT / points(indices) if self.unit.exact else 4)
            op = self.random.choice(["+=", "+=", "max=", "min="])
            self.say(f"{access(tensor.name, subscripts)} {op} {value.text}{self.where(terms, value.text)}")
            self.written(tensor, tensor.bound + value.bound * points(indices))

    def ragged(self):
        """An update whose range depends on another index: one on the left, or one that is summed."""
        tensor = self.writable()
        if not tensor or not tensor.shape:
            return
        indices = indices_for([*tensor.shape, *self.random.choices(self.unit.extents, k=self.random.randint(0, 2))])
        left = indices[: len(tensor.shape)]
        terms, own = Terms(self, indices, explicit=set(indices)), self.random.choice(left)
        if points(indices) > min(self.budget, 30_000) or len(indices) < 2:
            return
        bounds = self.varying(own, [self.random.choice([index for index in indices if index is not own])], 0.7)
        count = points(indices[len(left) :])
        value = self.value(terms, tensor.dtype, LIMIT / count if self.unit.exact else 4)
        op = self.random.choice(["+=", "+=", "max=", "+=!"] + ["="] * 3 * (indices == left))
        self.say(f"{access(tensor.name, names(left))} {op} {value.text}{self.where(terms, '', (own.name, bounds))}")
        self.written(tensor, tensor.bound + value.bound * count)

    def sort(self):
        indices = indices_for(self.random.choice(self.tensors).shape)
        if not indices or not self.unit.exact or points(indices) > self.budget:
            return
        terms, inner = Terms(self, indices, explicit=set(indices)), self.random.choice(indices)
        outer, places = [i for i in indices if i is not inner], self.random.choice([1, 3, inner.extent])
        clauses = [("r", f"0:{places}"), *[(inner.name, self.varying(inner, outer))] * self.chance(0.3)]
        keys = self.value(terms, self.arithmetic(), LIMIT).text
        tensor = self.add("int32", [*(i.extent for i in outer), places], max(1, inner.extent))
        self.say(f"{access(tensor.name, [*names(outer), 'r'])} argsort=! {keys}{self.where(terms, '', *clauses)}")

    def stored_as(self):
        """Values that pass through a complex or an 8-bit tensor."""
        dtype, shape, name = self.arithmetic(), self.shape(), self.name("Z")
        if dtype not in FLOATS or points(indices_for(shape)) * 3 > self.budget:
            return
        outer = indices_for(shape)
        terms, element = Terms(self, outer, explicit=set(outer)), access(name, names(outer))
        if self.unit.exact and self.chance(0.4):
            kind = self.random.choice(["float8_e4m3fn", "float8_e5m2"])
            self.say(f"{element} = {kind}({terms.term(dtype, 1, 100).text}){self.where(terms, '')}")
        else:
            inner = Terms(self, (indices := [*outer, Index("s", 3)]), explicit=set(indices))
            self.say(f"{element} +=! {inner.complex(dtype, 0)} * {inner.complex(dtype, 0)}{self.where(inner, '')}")
            reversed_ = [f"{i.extent - 1} - {i.name}" for i in outer]
            self.say(f"{access(name, reversed_)} += 1j * {element}{self.where(terms, '')}")
            element = f"real({element} * (1 + 1j))"
        self.say(f"{access(self.add(dtype, shape, 220).name, names(outer))} = {dtype}({element})")

    def loop(self):
        if self.loops > 1 or not self.writable():
            return
        steps = min(self.random.choice(self.unit.extents), 7)
        end = self.counter(steps + 1)
        end = self.random.choice([str(steps), str(steps), end, f"min({end} + 1, {steps})", f"({end} + 1) / 2"])
        # Fusion moves the maps just before a loop into its kernel, and a later update must still wait for their reads.
        earlier = self.writable()
        if self.chance(0.4):
            if self.is_entry and not self.loops and not self.unit.differentiable:
                self.input(inout=True)  # a temporary would be inlined into its reader
                earlier = self.writable() if self.tensors[-1].dtype == "bool" else self.tensors[-1]
            carried = [self.map(earlier.shape, earlier.dtype), self.negated(earlier)]
        else:
            carried = list({id(t): t for t in (earlier, self.writable())}.values())
        outer = (list(self.tensors), list(self.counters), self.budget, [(t.writable, t.cap) for t in self.tensors])
        for tensor in self.tensors:
            tensor.writable = any(tensor is t for t in carried)
        for tensor in carried:
            tensor.cap = tensor.bound = tensor.cap or max(tensor.bound, 50 if self.unit.exact else 4)
        self.counters.append(Index(self.name("t"), max(steps, 1)))
        first = self.random.choice("0001")
        head = self.random.choice([f"{first}:{end}"] * 4 + [f"{first}:{end}:2", f"{end} - 1:{first} - 1:-1"])
        if self.chance(0.25):
            head += f" while {self.counters[-1].name} < 2 || {Terms(self, []).condition(self.arithmetic(), 0)}"
        self.say(f"for {self.counters[-1].name} in {head} {{")
        self.loops, self.budget = self.loops + 1, max(1, self.budget // max(1, steps))
        for _ in range(self.random.randint(0, 2)):
            self.statement()
        for tensor in carried:
            self.update(tensor)
        self.loops -= 1
        self.say("}")
        self.tensors, self.counters, self.budget, states = outer
        for tensor, (writable, cap) in zip(self.tensors, states):
            tensor.writable, tensor.cap = writable, cap
        if earlier.writable and self.chance(0.7):
            self.update(earlier)

    def view(self, tensor, terms, conditions):
        """Some of a tensor, as text, and its shape."""
        items, shape, unused = [], [], list(terms.indices)
        for extent in tensor.shape:
            if self.chance(0.5) and (item := terms.subscript(extent, unused, conditions)):
                items.append(item)
                continue
            length = self.random.randint(0, extent) if self.chance(0.25) else extent
            sliding = [i.name for i in terms.indices if i.extent + length <= extent + 1]
            lo = self.random.choice([*sliding, str(self.random.randint(0, extent - length))])
            items.append("*" if length == extent else f"{lo}:{lo} + {length}")
            shape.append(length)
        return tensor.name if set(items) <= {"*"} else access(tensor.name, items), tuple(shape)

    def callee(self, terms, conditions, without=None):
        """The start of a new def, and the arguments for a call of it that `terms`' indices map."""
        body = Body(self.unit, depth=self.depth + 1, budget=max(1, self.budget // points(terms.indices)))
        terms.explicit.update(terms.indices)
        arguments = []
        sources = [tensor for tensor in self.tensors if tensor is not without]
        for tensor in self.random.choices(sources, k=self.random.randint(1, 2)) if sources else []:
            text, shape = self.view(tensor, terms, conditions)
            body.tensors.append(body.declare(Tensor(body.name("X"), tensor.dtype, shape, tensor.bound)))
            arguments.append(text)
        if self.chance(0.3) and not without:
            dtype = self.arithmetic()
            value = terms.term(dtype, 1, 100 if self.unit.exact else 4)
            body.tensors.append(body.declare(Tensor(body.name("X"), dtype, (), value.bound)))
            arguments.append(f"{dtype}({value.text})")
        if self.chance(0.5) and (available := [*terms.indices, *self.counters]):
            index = self.random.choice(available)
            body.counters.append(Index(body.name("n"), max(1, index.extent)))
            body.parameters.append(f"int {body.counters[0].name}")
            arguments.append(index.name)
        return body, arguments

    def called(self, terms, conditions, count):
        """The text of a call of a new def, and its results."""
        body, arguments = self.callee(terms, conditions)
        for _ in range(self.random.randint(1, 3)):
            body.statement()
        name = f"f{next(self.unit.serials)}"
        return f"{name}({', '.join(arguments)})", body.finish(name, count)

    def may_call(self):
        return self.depth < 3 and len(self.unit.defs) < 5 and self.chance(0.7**self.depth)

    def call_term(self, terms, dtype):
        if self.is_ragged or not self.may_call() or self.chance(0.4):
            inner = terms.term(dtype, 0, 100)
            form = self.random.choice(["ramp({})", "twice({}, abs)", "twice({}, ramp)"])
            return Term(form.format(f"-{inner.text}"), inner.bound + 1)
        conditions = []
        text, (result,) = self.called(terms, conditions, 1)
        subscripts = terms.subscripts(result.shape, conditions)
        return None if subscripts is None else terms.element(replace(result, name=text), subscripts, conditions, dtype)

    def call(self):
        """Bound to names if it is not mapped, and otherwise written to starred axes."""
        if not self.may_call():
            return
        terms, conditions = Terms(self, indices_for(self.shape()[: self.random.randint(0, 2)])), []
        text, results = self.called(terms, conditions, self.random.randint(1, 2))
        if conditions or any(len(r.shape) + len(terms.indices) > 4 for r in results):
            return
        targets = []
        for result in results:
            items = [(i.name, i.extent) for i in terms.indices]
            at = self.random.randint(0, len(items))
            items[at:at] = [("*", extent) for extent in result.shape]
            tensor = self.add(result.dtype, [extent for _, extent in items], result.bound)
            targets.append(access(tensor.name, [item for item, _ in items]) if terms.indices else tensor.name)
        self.say(f"{', '.join(targets)} = {text}{self.where(terms, text)}")

    def inout_call(self):
        tensor, terms, conditions = self.writable(), Terms(self, []), []
        if not tensor or not tensor.shape or not self.may_call():
            return
        body, arguments = self.callee(terms, conditions, without=tensor)
        text, shape = self.view(tensor, terms, conditions)
        if conditions or not shape:
            return
        own = body.declare(Tensor(body.name("X"), tensor.dtype, shape, tensor.bound, writable=True))
        body.tensors.append(own)
        for _ in range(self.random.randint(0, 2)):
            body.statement()
        body.update(own)
        body.close(name := f"f{next(self.unit.serials)}", [])
        self.say(f"{name}({', '.join([*arguments, text])})")
        self.written(tensor, own.bound)

    def library(self):
        """Labelled and generic calls."""
        matrices = [t for t in self.tensors if len(t.shape) == 2 and t.dtype in FLOATS and all(t.shape)]
        if not matrices:
            return
        a, n = self.random.choice(matrices), self.random.choice(self.unit.extents)
        (m, k), labelled = a.shape, self.chance(0.5)
        if not self.unit.exact and self.chance(0.5):
            name = self.add(a.dtype, a.shape, 1).name
            self.say(f"{name}(i, j) = spread({a.name}(i, j))" if labelled else f"{name} = spread({a.name})")
        elif (
            m * k * n <= 8 * self.budget and k * n <= self.budget and m * n <= self.budget and a.bound * k <= LIMIT / 3
        ):
            b = self.map((k, n), a.dtype)
            b.cap = max(3, LIMIT // (a.bound * k + 1))
            self.written(b, b.bound)
            b.cap, bound = None, a.bound * b.bound * k
            if labelled:
                self.say(f"{self.add(a.dtype, (n, m), bound).name}(j, i) = product({a.name}(i, k), {b.name}(k, j))")
            else:
                self.say(f"{self.add(a.dtype, (m, n), bound).name} = ramp(product({a.name}, {b.name}))")


def indices_for(shape):
    return [Index(name, extent) for name, extent in zip("ijklmpq", shape)]


def names(indices):
    return [index.name for index in indices]
