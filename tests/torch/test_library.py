"""Every def of the library that has a gradient, under PyTorch's own checks, in double."""

import numpy as np
import pytest
import torch

import tc
from tests.stdlib import kit
from tests.stdlib.cases import CASES

WITHOUT = {"sgd_step", "adam_step", "one_hot", "argmax", "numel"}  # they update in place, or give only integers
WITHOUT |= {"descending_keys", "argsort", "bucketize", "searchsorted", "categorical", "sample_logits", "multinomial"}
WITHOUT |= {name for name in tc.stdlib if "quantiz" in name}  # a step has no slope to compare with
LAST = {case.name: case for case in CASES if case.name not in WITHOUT}
TWICE = ("gelu", "softmax", "layer_norm", "cross_entropy", "conv2d", "max_pool2d", "embedding_bag", "linear_scan")
DETACHED = {"batch_norm_training"}  # their later results have no derivative, by design
ON_THE_CPU = ("softmax", "cross_entropy", "conv2d", "linear_scan")


def prepared(case, backend):
    """The def as a function of its float tensors, and those tensors."""
    device = "cuda" if backend == "cuda" and torch.cuda.is_available() else "cpu"  # host tensors are copied there
    values = kit.inputs(case, np.float64, "ordinary")
    values = [torch.tensor(value, device=device) if isinstance(value, np.ndarray) else value for value in values]
    values = [tc.stdlib[value] if isinstance(value, str) and value in tc.stdlib else value for value in values]
    floats = [n for n, value in enumerate(values) if torch.is_tensor(value) and value.is_floating_point()]

    def call(*tensors):
        given = dict(enumerate(values)) | dict(zip(floats, tensors))
        results = tc.stdlib[case.name](*given.values(), backend=backend, **case.named)
        return results[0] if case.name in DETACHED else results

    return call, [values[n].requires_grad_() for n in floats]


def test_no_def_is_left_out():
    assert {*LAST, *WITHOUT} == set(tc.stdlib)


def runs():
    for case in (case for case in CASES if case.name not in WITHOUT):
        last = LAST[case.name] is case
        quick = {
            "reference": last,
            "cpu": last and case.name in ON_THE_CPU,
            "simulator": last and case.name == "layer_norm",
        }
        for backend in (*quick, "cuda"):
            marks = pytest.mark.gpu if backend == "cuda" else () if quick[backend] else pytest.mark.slow
            yield pytest.param(case, backend, marks=marks, id=f"{case.name}-{backend}")


@pytest.mark.parametrize(("case", "backend"), list(runs()))
def test_gradcheck(case, backend):
    # A scatter's atomic additions come in any order on a GPU.
    checks = dict.fromkeys(("check_forward_ad", "check_batched_grad", "check_batched_forward_grad"), True)
    assert torch.autograd.gradcheck(*prepared(case, backend), fast_mode=True, nondet_tol=1e-12, **checks)


@pytest.mark.parametrize("name", TWICE)
def test_gradgradcheck(name):
    assert torch.autograd.gradgradcheck(*prepared(LAST[name], "reference"), fast_mode=True, check_fwd_over_rev=True)
