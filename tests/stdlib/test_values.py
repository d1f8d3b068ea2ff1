"""Every def against PyTorch, in each float type, on ordinary, large and extreme inputs."""

import itertools

import pytest

import tc
from tc.runtime import nvrtc
from tests.stdlib import kit
from tests.stdlib.cases import CASES, TOPICS

pytestmark = pytest.mark.filterwarnings("error::tc.TCWarning")


def combinations(firsts, quick):
    """Of a back end or an architecture with a type. All but those that are `quick` are marked slow."""
    pairs = itertools.product(firsts, kit.TYPES)
    return [pytest.param(*pair, marks=() if pair in quick else pytest.mark.slow) for pair in pairs]


def test_every_def_has_a_case():
    assert {case.name for case in CASES} == set(tc.stdlib)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
@pytest.mark.parametrize(("backend", "type_name"), combinations(["reference"], quick=[("reference", "double")]))
def test_called_from_python(backend, type_name, case):
    dtype = kit.TYPES[type_name]
    for trial in kit.TRIALS:
        values = kit.inputs(case, dtype, trial)
        expected = kit.expectation(case, values)
        passed = [tc.stdlib[value] if isinstance(value, str) else value for value in values]
        results = tc.stdlib[case.name](*passed, **case.named, backend=backend)
        kit.judge(case, values, kit.as_tuple(results), expected, dtype, trial)


@pytest.mark.parametrize("topic", TOPICS)
@pytest.mark.parametrize(
    ("backend", "type_name"), combinations(["cpu", "simulator"], quick=[("cpu", "float"), ("simulator", "half")])
)
def test_compiled(backend, type_name, topic):
    check_bundle(topic, backend, type_name)


@pytest.mark.gpu
@pytest.mark.parametrize("topic", TOPICS)
@pytest.mark.parametrize("type_name", kit.TYPES)
def test_on_a_gpu(type_name, topic):
    check_bundle(topic, "cuda", type_name)


def check_bundle(topic, backend, type_name):
    cases, dtype = TOPICS[topic], kit.TYPES[type_name]
    for trial in kit.TRIALS:
        values = [kit.inputs(case, dtype, trial) for case in cases]
        expected = [kit.expectation(case, own) for case, own in zip(cases, values)]
        results = iter(kit.bundle(topic, type_name)(*kit.arrays(itertools.chain(*values)), backend=backend))
        for case, own, wanted in zip(cases, values, expected):
            kit.judge(case, own, [next(results) for _ in tc.stdlib[case.name].results], wanted, dtype, trial)


@pytest.mark.skipif(not nvrtc.available(), reason="no NVRTC")
@pytest.mark.parametrize("topic", TOPICS)
@pytest.mark.parametrize(("arch", "type_name"), combinations(["sm_80", "sm_90"], quick=[("sm_90", "bfloat16")]))
def test_assembles(arch, type_name, topic):
    values = [value for case in TOPICS[topic] for value in kit.inputs(case, kit.TYPES[type_name], "ordinary")]
    compiled = kit.bundle(topic, type_name).compile(*kit.arrays(values), backend="cuda", arch=arch)
    assert "bytes spilled" in compiled.explain()  # which only the assembler can tell
