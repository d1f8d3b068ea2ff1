"""The last interface."""

import pytest
import torch
from torch.testing import assert_close

import tc
import tensor_comprehensions as old
from tensor_comprehensions import tclib
from tests.compat.conftest import FOUND
from tests.compat.test_layers import PRODUCT, A, B


def test_the_factory_is_asked_once_for_each_def_and_size():
    asked = []
    defs = old.define(PRODUCT, lambda source, name, *inputs: asked.append(name) or old.MappingOptions("naive"))
    out = defs.product(A.clone().requires_grad_(), B)
    assert not out.requires_grad
    assert defs.product(2 * A, B, outputs=(out,), unchecked=True) is out
    assert_close(out, 2 * A @ B)
    assert isinstance(defs("both", A, B), tuple)
    assert_close(defs.product(A[:2], B), A[:2] @ B)
    assert asked == ["product", "both", "product"]


def test_the_lower_level():
    assert tclib.parse_defs(PRODUCT) == ["product", "doubled_grad", "both"]
    executor = tclib.compile(PRODUCT, "product", (A, B), tclib.MappingOptions("naive"))
    assert_close([executor.run((A, B), ()), executor.unchecked_run((A, B))], [A @ B] * 2)
    cache = old.CompilationCache(PRODUCT)
    with pytest.raises(tc.ArgumentError, match="compile first"):
        cache.run("both", (A, B))
    cache.compile("both", (A, B), old.MappingOptions("naive"))
    assert cache.is_compiled("both", (A, B))
    outputs = cache.alloc_outputs("both", (A, B))
    cache.unchecked_run("both", (A, B), tuple(outputs))
    assert_close(outputs, [A.sum(1), A @ B])


def test_make_autograd():
    defs = old.define(PRODUCT, old.make_naive_options_factory())
    a, b = A.clone().requires_grad_(), B.clone().requires_grad_()
    old.make_autograd(defs.product, defs.doubled_grad)(a, b).sum().backward()
    assert_close(a.grad, 2 * torch.ones(3, 5) @ B.T)
    only_first = old.make_autograd(lambda x, n: x * n, lambda x, n, gradient: gradient * n)
    assert_close(torch.autograd.grad(only_first(a, 3).sum(), a)[0], torch.full((3, 4), 3.0))
    with pytest.raises(tc.ArgumentError, match="1 gradients for 2 inputs"):
        only_first(a, a).sum().backward()


def test_tuned_options_travel_through_a_file(searches, options_used, tmp_path):
    file = tmp_path / "options"
    file.touch()
    config = old.TunerConfig().threads(5).generations(3).pop_size(4).devices("0")
    old.SILENT = True
    tuning = old.make_autotuned_options_factory("naive", config, str(file), store_to_cache=True)
    old.define(PRODUCT, tuning).product(A, B)
    loading = old.define(PRODUCT, old.make_load_from_cache_options_factory(str(file)))
    assert_close(loading.product(A, B), A @ B)
    with pytest.raises(tc.ArgumentError, match="no options"):
        loading.both(A, B)
    old.SILENT = False
    old.autotune_and_compile(PRODUCT, "product", A, B, cache_filename=str(file), load_from_cache=True)(A, B)
    assert options_used == [FOUND] * 3
    assert [(s["seconds"], s["options"], s["progress"]) for s in searches] == [(10, None, False), (30, FOUND, True)]
    file.write_text(file.read_text().replace('"cpu"', '"cuda"'))
    assert [found.native for found in old.MappingOptionsCache(file).load(PRODUCT, "product", (A, B), 10)] == [None]


def test_a_file_of_the_old_format_is_kept(searches, tmp_path):
    file = tmp_path / "options"
    file.write_bytes(b"\n\x94\x03protobuf")
    with pytest.warns(tc.TCWarning, match="tune again"):
        assert old.MappingOptionsCache(file).load(PRODUCT, "product", (A, B), 1) == []
    with pytest.warns(tc.TCWarning, match="another format"):
        best = old.Tuner(PRODUCT, file).tune("product", (A, B), old.MappingOptions("naive"), old.TunerConfig())
    assert [str(found) for found in old.MappingOptionsCache(file).load(PRODUCT, "product", (A, B), 1)] == [str(best)]
    assert [path.read_bytes() for path in tmp_path.glob("options.old-*")] == [b"\n\x94\x03protobuf"]


def test_a_file_of_endless_nesting_holds_no_options(tmp_path):
    file = tmp_path / "options"
    file.write_text("[" * 100_000)
    with pytest.warns(tc.TCWarning, match="tune again"):
        assert old.MappingOptionsCache(file).load(PRODUCT, "product", (A, B), 1) == []


def test_assert_almost_equal():
    old.assert_almost_equal(A + 1e-3, A, A, B, operations=10, precision=1e-5)
    for wrong in (A + 1e-2, A * torch.nan):
        with pytest.raises(AssertionError, match="differ"):
            old.assert_almost_equal(wrong, A, A, B, operations=10, precision=1e-5)


@pytest.mark.parametrize(
    ("switch_on", "words"),
    [
        (lambda: old.dump_cuda(True), "__global__"),
        (lambda: old.SetDebugFlags(debug_lang=True, dump_cuda=False), "def product"),
        (lambda: old.GlobalDebugInit(["tc", "--dump_cuda=true", "--debug_halide=false"]), "__global__"),
    ],
)
def test_debug_switches(switch_on, words, capsys):
    old.cuda_compiler("llvm")
    switch_on()
    executor = old.compile(PRODUCT, "product", "naive", A, B)
    assert words in capsys.readouterr().out
    executor(A, B)
    old.SetDebugFlags()
    executor(A[:2], B)
    assert not capsys.readouterr().out
