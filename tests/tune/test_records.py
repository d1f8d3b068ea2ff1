"""Which calls use a record, and what happens to records that cannot be used."""

import json
from dataclasses import replace

import pytest

import tc
from tc.api import backends, dispatch, records
from tc.api.binding import bind
from tc.api.tune import search
from tc.options import Gpu
from tc.sema.stack import deep_stack
from tests.agreement import random

SOURCE = """
def pool(float(N) X, int step) -> (Y) { Y(n) +=! X(step * n + k) where k in 0:2 }
def product(float(M,K) A, float(K,N) B) -> (C) { C(m,n) +=! A(m,k) * B(k,n) }
"""
FOUND = tc.Options(threads=64)
GPU = backends.Backend("cuda", Gpu())


def subject(f, args, backend=GPU):
    return records.Subject.of(bind(f.unit, args).signature(args), backend, tc.Options())


def remember(f, args, options=FOUND, constants=(), backend=GPU):
    records.save(f.unit, records.Record(subject(f, args, backend), dict(constants), "another version", options))


def used(f, *args, arch="sm_90", **settings):
    return f.compile(*args, arch=arch, **settings).options


def test_a_record_is_for_one_program_signature_and_device():
    f, x = tc.define(SOURCE).pool, random(100)
    remember(f, [x, 2], constants={"step": 2})
    assert used(f, x, 2) == used(tc.define(SOURCE, filename="elsewhere.tc").pool, tc.Spec(100), 2) == FOUND
    assert used(f, x, 2, options=tc.Options()) == tc.Options()
    others = [used(f, x, 3), used(f, x[:96], 2), used(f, random(200)[::2], 2), used(f, x, 2, arch="sm_80")]
    assert {*others, used(tc.define(SOURCE.replace("0:2", "0:3")).pool, x, 2)} == {tc.Options()}


def test_a_function_that_was_already_called_takes_up_the_result(monkeypatch):
    f, x, seen, specialise = tc.define(SOURCE).pool, random(100), [], dispatch.specialise
    monkeypatch.setattr(dispatch, "specialise", lambda *args: seen.append(args[3]) or specialise(*args))

    def tune(binding, values, backend, *rest):
        remember(f, values, backend=backend)
        return records.Record(subject(f, values), {}, "", FOUND)

    monkeypatch.setattr(search, "tune", tune)
    for call in (f, f, f.tune, f, f):
        call(x, 2)
    assert seen == [tc.Options(), FOUND]


def test_the_nearest_is_by_device_and_then_by_shape():
    f = tc.define(SOURCE).pool
    for unroll, length, arch in [(1, 100, "sm_80"), (2, 4000, "sm_90"), (3, 128, "sm_90"), (4, 50, "sm_90")]:
        remember(f, [random(length), 2], tc.Options(unroll=unroll), backend=replace(GPU, target=Gpu(arch)))
    assert [r.options.unroll for r in records.nearest(f.unit, subject(f, [random(100), 2]))] == [3, 4, 2, 1]


@pytest.mark.parametrize(
    "damage",
    [
        "",
        "[]",
        '{"format": 1}',
        {"format": 2},
        {"options": {"threads": 64, "tf32": True}},
        {"options": {"threads": 65}},
        {"options": {"warps": 2}},
        {"options": {"tile": [7, 3, 5], "threads": 1024}},
        {"shapes": {"A": 3}},
        {"constants": {"absent": 1}},
        {"trials": [1]},
    ],
    ids=str,
)
def test_a_record_that_cannot_be_used_is_passed_over(damage, tuning_folder):
    f, args = tc.define(SOURCE).product, [random(256, 256)] * 2
    remember(f, args)
    assert used(f, *args) == FOUND
    (path,) = tuning_folder.glob("*/*.json")
    path.write_text(damage if isinstance(damage, str) else json.dumps(json.loads(path.read_text()) | damage))
    assert used(f, *args) == tc.Options()
    assert not any(record.options.tf32 for record in records.nearest(f.unit, subject(f, args)))


def test_a_folder_that_cannot_be_written_is_a_warning(tuning_folder):
    tuning_folder.write_text("a file in the folder's place")
    f = tc.define(SOURCE).pool
    with pytest.warns(tc.TCWarning, match="cannot save"):
        remember(f, [random(100), 2])
    assert used(f, random(100), 2) == tc.Options()


@pytest.mark.parametrize("text", ["[" * 100_000, '{"a":' * 100_000], ids=["lists", "objects"])
def test_a_record_of_endless_nesting_is_passed_over(text):
    f, x = tc.define(SOURCE).pool, random(100)
    remember(f, [x, 2])
    (path,) = records.folder(f.unit).iterdir()
    path.write_text(text)
    assert used(f, x, 2) == tc.Options()
    with deep_stack():  # as while another thread compiles
        assert records.nearest(f.unit, subject(f, [x, 2])) == []


@pytest.mark.parametrize(
    "damage",
    [{"constants": {"X": 1}}, {"shapes": {"X": [10**400]}}, {"seconds": []}, {"default_seconds": float("nan")}],
    ids=lambda damage: next(iter(damage)),
)
def test_a_record_with_a_senseless_field_is_passed_over(damage):
    f, x = tc.define(SOURCE).pool, random(100)
    remember(f, [x, 2])
    (path,) = records.folder(f.unit).iterdir()
    path.write_text(json.dumps(json.loads(path.read_text()) | damage))
    assert used(f, x, 2) == tc.Options()
    assert records.nearest(f.unit, subject(f, [x, 2])) == []
