"""The last interface: `define(source, factory)`, where the factory gives options for each new set of sizes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tc import forks
from tc.compat import tclib
from tc.compat.files import FileName
from tc.compat.options import MappingOptions, TunerConfig
from tc.diagnostics import ArgumentError

Factory = Callable[..., Any]  # from the source, a def's name and then the inputs, to options


class Executor:
    def __init__(self, executor: tclib.TcExecutor) -> None:
        self.executor = executor

    def __call__(self, *inputs: Any, outputs: Any = None, unchecked: bool = False) -> Any:
        return self.executor.run(inputs, outputs, unchecked)


class TC:
    """Has a method for each def."""

    def __init__(self, tc: str, mapping_options_factory: Factory) -> None:
        if not callable(mapping_options_factory):
            raise ArgumentError("define's second argument is an options factory; a def is named with name=")
        self.tc, self.mapping_options_factory = tc, mapping_options_factory
        self.compilation_cache = tclib.CompilationCache(tc)
        for name in tclib.parse_defs(tc):
            vars(self).setdefault(name, functools.partial(self, name))

    def __call__(self, entry_point: str, *inputs: Any, outputs: Any = None, unchecked: bool = False) -> Any:
        if not self.compilation_cache.is_compiled(entry_point, inputs):
            options = self.mapping_options_factory(self.tc, entry_point, *inputs)
            if options is None:
                raise ArgumentError(f"the factory has no options for {entry_point} with inputs of these sizes")
            self.compilation_cache.compile(entry_point, inputs, options)
        return self.compilation_cache.run(entry_point, inputs, outputs, unchecked)


def compile(tc: str, entry_point: str, mapping_options: Any, *inputs: Any) -> Executor:
    return Executor(tclib.TcExecutor(tc, entry_point, inputs, mapping_options))


def autotune(
    tc: str,
    entry_point: str,
    *inputs: Any,
    starting_options: Any = None,
    tuner_config: TunerConfig | None = None,
    cache_filename: FileName | None = None,
    load_from_cache: bool = False,
    store_to_cache: bool = False,
) -> MappingOptions:
    """If the file has nothing for these inputs, the search starts from `starting_options`."""
    if (load_from_cache or store_to_cache) and not cache_filename:
        raise ArgumentError("load_from_cache and store_to_cache need a cache_filename")
    if load_from_cache and cache_filename:
        starting_options = _load(cache_filename, tc, entry_point, *inputs) or starting_options
    tuner = tclib.Tuner(tc, cache_filename if store_to_cache else None)
    return tuner.tune(entry_point, inputs, starting_options, tuner_config)


def autotune_and_compile(tc: str, entry_point: str, *inputs: Any, **settings: Any) -> Executor:
    """Takes what `autotune` does."""
    return compile(tc, entry_point, autotune(tc, entry_point, *inputs, **settings), *inputs)


def _naive(tc: str, entry_point: str, *inputs: Any) -> MappingOptions:
    return MappingOptions()


def _load(cache_filename: FileName, tc: str, entry_point: str, *inputs: Any) -> MappingOptions | None:
    return next(iter(tclib.MappingOptionsCache(cache_filename).load(tc, entry_point, inputs)), None)


def make_naive_options_factory() -> Factory:
    return _naive


def make_load_from_cache_options_factory(cache_filename: FileName) -> Factory:
    return functools.partial(_load, cache_filename)


def make_autotuned_options_factory(
    starting_options: Any = None,
    tuner_config: TunerConfig | None = None,
    cache_filename: FileName | None = None,
    load_from_cache: bool = False,
    store_to_cache: bool = False,
) -> Factory:
    return functools.partial(
        autotune,
        starting_options=starting_options,
        tuner_config=tuner_config,
        cache_filename=cache_filename,
        load_from_cache=load_from_cache,
        store_to_cache=store_to_cache,
    )


def make_autograd(forward_fun: Callable[..., Any], backward_fun: Callable[..., Any] | None) -> Callable[..., Any]:
    """`backward_fun` takes the inputs and then the gradients of the results, and gives those of the inputs."""
    with forks.postponed():
        from tc.compat.autograd import Paired  # nothing else here needs PyTorch

    return functools.partial(Paired.apply, forward_fun, backward_fun)


def assert_almost_equal(actual: Any, expected: Any, *inputs: Any, operations: int = 1, precision: float = 1e-7) -> None:
    """The difference may be `operations * precision` times the largest value in `inputs`."""
    limit = operations * precision * max((abs(tensor).max().item() for tensor in inputs), default=0.0)
    difference = abs(actual - expected).max().item()
    if not difference <= limit:
        raise AssertionError(f"the results differ by {difference}, and at most {limit} is allowed")
