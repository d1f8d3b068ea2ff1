"""Random expressions, for the generator.

Every value has a known bound. In an exact program all values are whole numbers small enough for any sum of them to
be exact in any order, so back ends must agree to the bit. In a smooth one every operator is continuous.
"""

import math
from dataclasses import dataclass, field

FLOATS = ["float", "float", "float", "double", "half", "bfloat16"]
INTEGERS = ["int32", "int32", "int64", "int8", "int16", "uint8", "uint16", "uint32", "uint64"]
UNSIGNED = {"uint8": 255, "uint16": 2**16, "uint32": 2**32, "uint64": 2**64}


@dataclass
class Tensor:
    name: str
    dtype: str
    shape: tuple
    bound: float
    writable: bool = False
    cap: float | None = None  # the bound that a loop must keep it within


@dataclass(frozen=True)
class Index:
    """An index, loop variable or integer scalar whose values lie in `0:extent`."""

    name: str
    extent: int


@dataclass(frozen=True)
class Term:
    text: str
    bound: float


def access(name, subscripts):
    return f"{name}({', '.join(subscripts)})" if subscripts else name


def points(indices):
    return math.prod(max(1, index.extent) for index in indices)


@dataclass
class Terms:
    """Makes expressions over the indices of one statement."""

    body: object
    indices: list
    explicit: set = field(default_factory=set)  # indices used in a way that might infer another range
    inferred: set = field(default_factory=set)
    guarded: bool = False

    def __post_init__(self):
        self.random, self.exact = self.body.random, self.body.unit.exact

    def chance(self, probability):
        return self.random.random() < probability

    def tamed(self, term, limit, dtype):
        if term.bound <= limit:
            return term
        if not self.exact:
            return Term(f"{self.random.choice(['tanh', 'sin'])}({term.text})", 1)
        return Term(f"{dtype}({term.text} % 7 - 3)" if dtype != "bool" else term.text, 3)

    def subscript(self, extent, unused, conditions):
        """One that is in `0:extent` under the conditions that it adds, or `None`."""
        alike = [index for index in unused if index.extent == extent]
        if alike and (self.chance(0.8) or not extent):
            index = alike[0] if self.chance(0.7) else self.random.choice(alike)
            unused.remove(index)
            self.inferred.update([] if self.guarded else [index])
            return index.name
        if not extent:
            return None
        available = [*self.indices, *self.body.counters]
        if not available or self.chance(0.1):
            return str(self.random.randrange(extent))
        index, other = self.random.choice(available), self.random.choice(available)
        self.explicit.update([index, other])
        i, room, shift = index.name, extent - index.extent, self.random.choice([-2, -1, 1, 3])
        choices = [f"({i} * {self.random.randint(1, 3)} + {shift}) % {extent}", f"min({i}, {extent - 1})", "guard"]
        if room >= 0:
            choices += [f"{i} + {self.random.randint(0, room)}", f"{extent - 1} - {i}", i]
        if room + 1 >= other.extent:
            choices += [f"{i} + {other.name}"] * 3
        if index.extent <= 2 * extent:
            choices.append(f"{i} / 2")
        if 2 * index.extent <= extent:
            choices += [f"2 * {i} + 1"] * 2
        if self.body.is_entry:
            choices.append("gather")
        choice = self.random.choice(choices)
        if choice == "gather":
            return f"{self.body.positions((index.extent,), extent)}({i})"
        if choice == "guard":
            conditions.append(f"{i} + {shift} >= 0 && {i} + {shift} < {extent}")
            return f"{i} + {shift}"
        return choice

    def subscripts(self, shape, conditions):
        unused = list(self.indices)
        found = [self.subscript(extent, unused, conditions) for extent in shape]
        if conditions or None in found:
            self.explicit.update(self.indices)
        return None if None in found else found

    def source(self):
        """Mostly a recent tensor, and one that fits the indices."""
        extents = [index.extent for index in self.indices]
        tensors = self.body.tensors
        weights = [(1 + n) * (1 + 4 * sum(e in extents for e in t.shape)) for n, t in enumerate(tensors)]
        return self.random.choices(tensors, weights)[0]

    def element(self, tensor, subscripts, conditions, dtype):
        """A read of `tensor`, with exactly the type `dtype`."""
        term = Term(access(tensor.name, subscripts), tensor.bound)
        if tensor.dtype in UNSIGNED and term.bound > 255:
            term = Term(f"({term.text} % 5)", 4)
        if tensor.dtype != dtype:
            term = Term(f"{dtype}({term.text})", term.bound)
        return Term(f"({' && '.join(conditions)} ? {term.text} : {dtype}(0))", term.bound) if conditions else term

    def load(self, dtype, tensor=None):
        tensor, conditions = tensor or self.source(), []
        subscripts = self.subscripts(tensor.shape, conditions)
        return Term(f"{dtype}(2)", 2) if subscripts is None else self.element(tensor, subscripts, conditions, dtype)

    def loose(self, dtype):
        """An operand that takes the type of the other."""
        available = [*self.indices, *self.body.counters]
        if available and self.chance(0.3) and (dtype in FLOATS or dtype == "int64"):
            index = self.random.choice(available)
            return Term(f"({index.name} % 4)", 3)
        value = self.random.randint(1, 3) if self.exact else self.random.choice([0.5, 0.1, 1.25])
        return Term(f"{value}.0" if self.exact and dtype in FLOATS and self.chance(0.5) else str(value), value)

    def condition(self, dtype, depth):
        if self.indices and (self.chance(0.5) or not self.exact):
            a, b = self.random.choice(self.indices), self.random.choice([*self.indices, *self.body.counters])
            self.explicit.update(self.indices)
            return self.random.choice([f"{a.name} <= {b.name}", f"{a.name} % 2 == 0", f"{a.name} > 0"])
        if not self.exact:
            return "true"
        test = self.random.choice(["<", "<=", "==", "!=", ">"])
        text = f"{self.term(dtype, depth, 100).text} {test} {self.loose(dtype).text}"
        if self.chance(0.2):
            self.explicit.update(self.indices)
            return f"(!({text}) {self.random.choice(['&&', '||'])} {self.condition(dtype, 0)})"
        return text

    def bits(self, depth):
        """Integer arithmetic that is free to wrap."""
        if not depth:
            tensor = self.source()
            return self.load(tensor.dtype if tensor.dtype in INTEGERS else self.random.choice(INTEGERS), tensor).text
        a = self.bits(depth - 1)
        b = self.bits(depth - 1) if self.chance(0.6) else self.random.choice(["3", "31", "40", "1103515245", "(-2)"])
        if self.chance(0.2):
            return f"{self.random.choice(['popcount', 'abs', '~', '-', *INTEGERS])}({a})"
        return f"({a} {self.random.choice(['+', '-', '*', '/', '%', '&', '|', '^', '<<', '>>'])} {b})"

    def term(self, dtype, depth, limit):
        """An expression of the type `dtype`, which is a float or a signed integer of 32 bits or more."""
        return self.tamed(self._term(dtype, depth), limit, dtype)

    def _term(self, dtype, depth):
        if not depth:
            return self.load(dtype)
        kinds = ["sum"] * 4 + ["product"] * 3 + ["extreme", "choice", "unary", "load", "call", "call"]
        kind = self.random.choice(kinds + ["complex", "draw"] + ["bits", "quotient"] * self.exact)
        if kind == "draw":
            self.explicit.update(self.indices)
            given = ", ".join(["SEED", *(index.name for index in (*self.indices, *self.body.counters))])
            return Term(f"{dtype}(int(uniform({given}) * 4))", 3)
        if kind == "complex" and dtype in FLOATS:
            a, b = (self.complex(dtype, depth - 1) for _ in range(2))
            forms = ["real({} * {})", "imag({} * conj({}))"] + ["abs(exp({}) / (9j + {}))"] * (not self.exact)
            return Term(f"{dtype}({self.random.choice(forms).format(a, b)})", 20)
        if kind == "call" and (called := self.body.call_term(self, dtype)):
            return called
        if kind == "bits":
            return Term(f"{dtype}(wide({self.bits(2)}) % 5)", 4)
        if kind == "choice":
            condition = self.condition(dtype, depth - 1)
            before, self.guarded = self.guarded, True
            a, b = self.term(dtype, depth - 1, 100), self.term(dtype, depth - 1, 100)
            self.guarded = before
            return Term(f"({condition} ? {a.text} : {b.text})", max(a.bound, b.bound))
        a = self.term(dtype, depth - 1, 100 if self.exact else 6)
        if kind in ("load", "call", "complex"):
            return a
        if kind == "unary":
            return self.unary(a, dtype)
        if kind == "quotient" and dtype in FLOATS:
            return Term(f"floor({a.text} / 3)", a.bound + 1)
        b = self.loose(dtype) if self.chance(0.3) else self.term(dtype, depth - 1, 30 if self.exact else 3)
        if kind == "sum":
            return Term(f"({a.text} {self.random.choice('+-')} {b.text})", a.bound + b.bound)
        if kind == "product":
            return Term(f"({a.text} * {b.text})", a.bound * b.bound)
        if kind == "quotient":
            return Term(f"({a.text} / {b.text})", a.bound)
        names = ["min", "max"] + ["fmin", "fmax"] * (dtype in FLOATS)
        return Term(f"{self.random.choice(names)}({a.text}, {b.text})", max(a.bound, b.bound))

    def complex(self, dtype, depth):
        """Its parts are at most 3."""
        return f"complex({self.term(dtype, depth, 3).text}, {self.term(dtype, 0, 3).text})"

    def unary(self, a, dtype):
        if self.exact:
            name = self.random.choice(["-", "abs", "sign", "round" if dtype in FLOATS else "-"])
            return Term(f"{name}({a.text})", a.bound)
        forms = {"tanh({})": 1, "exp(sin({}))": 3, "erf({})": 1, "(1 / (2 + cos({})))": 1, "sqrt(2 + sin({}))": 2}
        forms["cos({} * QUARTER)"] = 1
        form = self.random.choice(list(forms))
        return Term(form.format(a.text), forms[form])
