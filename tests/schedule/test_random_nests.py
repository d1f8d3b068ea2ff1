"""Loop nests with random affine dependences, on integers, so that any broken dependence changes some bit.

The tiles are made small, so that sizes which the reference can run still cross many. TC_FUZZ_PROGRAMS asks for more.
"""

import os
import random as python_random

import pytest

import tc
from tc.poly.tiling import Shape
from tc.schedule.polyhedral import shapes
from tests.agreement import assert_agrees_in_any_order, random

COUNT = int(os.environ.get("TC_FUZZ_PROGRAMS", 8))
FIRST = int(os.environ.get("TC_FUZZ_SEED", 0))
FOUND = [95]  # a footprint whose hull is wider than its box
BACKENDS = ["cpu", "simulator", "reversed", pytest.param("cuda", marks=pytest.mark.gpu)]
MARGIN = 2  # the loops stay this far from the edges, and no offset is larger


class Nest:
    def __init__(self, seed):
        self.rng = rng = python_random.Random(seed)
        self.size = rng.choice([13, 16, 19])
        self.batch = "b, " if rng.random() < 0.25 else ""
        self.arrays = ["A", "B"][: rng.choice([1, 1, 2])]
        self.reach = rng.choice(["near", "near", "behind", "far"])
        self.indices = rng.choice(["ij", "ij", "ij", "tij", "kij"])

    def subscript(self, own, visible):
        rng = self.rng
        if own not in visible:
            own = rng.choice(visible)
        if self.reach == "far" and rng.random() < 0.25:
            other = rng.choice(visible)
            return rng.choice(
                [other, f"N - 1 - {other}", f"{other} / 2", str(rng.randrange(self.size)), f"X({own}, 0) % N"]
            )
        offset = rng.randint(-MARGIN, 0 if self.reach == "behind" else MARGIN) * (rng.random() < 0.7)
        return f"{own} + {offset}".replace("+ -", "- ") if offset else own

    def read(self, visible):
        rng, pair = self.rng, "ij"
        if "k" in visible and rng.random() < 0.6:
            array, pivoted = rng.choice(self.arrays), (i if i in visible else "k" for i in rng.choice(["ik", "kj"]))
            return f"{array}({self.batch}{', '.join(pivoted)})"
        return f"{rng.choice(self.arrays)}({self.batch}{', '.join(self.subscript(own, visible) for own in pair)})"

    def statements(self, visible):
        rng, lines = self.rng, []
        where = ""
        if "j" not in visible and rng.random() < 0.5:
            visible, where = [*visible, "j"], f" where j in {MARGIN}:N - {MARGIN}"
        terms = [f"{rng.randint(1, 5)} * {self.read(visible)}" for _ in range(rng.randint(1, 3))]
        own = self.batch.rstrip(", ")
        scalar = f"({own})" if own else ""
        roll = rng.random() if not where else 1
        if roll < 0.15:
            name = f"s{rng.randrange(1000)}"
            i, j = visible[0], visible[-1]
            lines.append(
                f"{name}{scalar} {rng.choice(['+', 'max'])}=! {self.arrays[0]}({self.batch}{i}, r) where r in 0:{j}"
            )
            terms.append(name + scalar)
        elif roll < 0.25:
            name = f"s{rng.randrange(1000)}"
            lines += [
                f"{name}{scalar} = {self.read(visible)}",
                f"for r in 0:3 {{ {name}{scalar} = {name}{scalar} * 3 + r }}",
            ]
            terms.append(name + scalar)
        value = f"({' + '.join(terms)} + X({visible[0]}, {visible[-1]})) % 1009"
        target = f"{rng.choice(self.arrays)}({self.batch}{', '.join(i if i in visible else visible[-1] for i in 'ij')})"
        if rng.random() < 0.15:
            condition = rng.choice([f"({visible[0]} + {visible[-1]}) % 2 == 0", f"{self.read(visible)} > 300"])
            value = f"{condition} ? {value} : {target}"
        lines.append(f"{target} = {value}{where}")
        if not where and rng.random() < 0.15:
            lines.append(f"top{scalar} = max(top{scalar}, {target})")
        return lines

    def loop(self, depth, visible):
        rng, index = self.rng, self.indices[depth]
        lo, hi = str(MARGIN), f"N - {MARGIN}"
        if index == "t":
            lo, hi = "0", rng.choice(["3", "steps"])
        elif visible and rng.random() < (0.7 if "k" in visible else 0.15):
            lo, hi = rng.choice([(f"{visible[0]} + 1", hi), (f"{visible[0]} + 1", hi), (lo, visible[-1])])
        visible = visible if index == "t" else [*visible, index]
        if depth + 1 == len(self.indices):
            body = [line for _ in range(rng.choice([1, 1, 2])) for line in self.statements(visible)]
        else:
            body = [self.loop(depth + 1, visible)]
            if visible and rng.random() < 0.3:
                extra = self.statements(visible)
                body = rng.choice([extra + body, body + extra, extra if index == "i" else body])
        return f"for {index} in {lo}:{hi} {{\n" + "\n".join(body) + "\n}"

    def program(self):
        rng, lead = self.rng, "C, " if self.batch else ""
        lines = [f"{name}({self.batch}i, j) = Y({self.batch}i, j) + {n}" for n, name in enumerate(self.arrays)]
        lines += ["top(b) = 0 where b in 0:C" if self.batch else "top = 0", self.loop(0, [])]
        results = self.arrays
        if self.reach == "behind" and rng.random() < 0.7:  # only a corner is wanted
            lines.append(f"corner{'(b)' if self.batch else ''} = A({self.batch}N - {MARGIN + 1}, N - {MARGIN + 1})")
            results = ["corner"]
        head = f"def f(int32(N, N) X, int32({lead}N, N) Y, int steps) -> ({', '.join(results)}, top)"
        shape = (self.size, self.size)
        x, y = random(*shape, dtype="int32", below=1009), random(*[3] * bool(lead), *shape, dtype="int32", below=997)
        return head + " {\n" + "\n".join(lines) + "\n}", [x, y, rng.choice([0, 1, 5])]


@pytest.fixture
def small_tiles(monkeypatch):
    def choose(seed):
        real = shapes.shape

        def shape(scop, stage, target):
            rng, found = python_random.Random(seed), real(scop, stage, target)
            if not shapes.wants_wavefront(scop, stage, target):
                return found
            sizes = (1 if member.is_parallel else rng.choice([3, 4, 4, 8]) for member in stage.members)
            return Shape(tuple(sizes), found.skewed_members)

        monkeypatch.setattr(shapes, "shape", shape)
        monkeypatch.setattr(shapes, "_SHORTEST_FRONT", 3)

    return choose


@pytest.mark.filterwarnings("ignore::tc.TCWarning")
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("seed", sorted({*range(FIRST, FIRST + COUNT), *FOUND}))
def test_a_random_nest_agrees_with_the_reference(seed, backend, small_tiles):
    source, arguments = Nest(seed).program()
    small_tiles(seed)
    print(source)
    assert_agrees_in_any_order(lambda: tc.define(source).f, arguments, backend)
