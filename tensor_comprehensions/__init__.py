"""The Python interfaces of 2018, for scripts that already use them. New code imports `tc`."""

from typing import Any

from tc.compat.database import database
from tc.compat.debug import global_debug_init as GlobalDebugInit
from tc.compat.debug import set_debug_flags as SetDebugFlags
from tc.compat.factories import (
    TC,
    Executor,
    assert_almost_equal,
    autotune,
    autotune_and_compile,
    compile,
    make_autograd,
    make_autotuned_options_factory,
    make_load_from_cache_options_factory,
    make_naive_options_factory,
)
from tc.compat.layers import Layer as TcUnit
from tc.compat.options import MappingOptions, TunerConfig, autotuner_settings, small_sizes_autotuner_settings
from tensor_comprehensions import mapping_options, tclib
from tensor_comprehensions.tclib import (
    CompilationCache,
    MappingOptionsCache,
    TcExecutor,
    Tuner,
    cuda_compiler,
    debug_halide,
    debug_lang,
    debug_tc_mapper,
    debug_tuner,
    dump_cuda,
    dump_ptx,
    llvm_flags,
    logtostderr,
    nvcc_flags,
)

__all__ = [
    "SILENT",
    "TC",
    "CompilationCache",
    "CudaMappingOptions",
    "Executor",
    "GlobalDebugInit",
    "MappingOptions",
    "MappingOptionsCache",
    "Options",
    "SetDebugFlags",
    "TcExecutor",
    "TcUnit",
    "Tuner",
    "TunerConfig",
    "assert_almost_equal",
    "autotune",
    "autotune_and_compile",
    "autotuner_settings",
    "compile",
    "cuda_compiler",
    "database",
    "debug_halide",
    "debug_lang",
    "debug_tc_mapper",
    "debug_tuner",
    "define",
    "dump_cuda",
    "dump_ptx",
    "llvm_flags",
    "logtostderr",
    "make_autograd",
    "make_autotuned_options_factory",
    "make_load_from_cache_options_factory",
    "make_naive_options_factory",
    "mapping_options",
    "nvcc_flags",
    "small_sizes_autotuner_settings",
    "tclib",
]

Options = CudaMappingOptions = MappingOptions
SILENT = False  # true hides the tuner's progress


def define(lang: str, mapping_options_factory: Any = None, **settings: Any) -> Any:
    """With a factory, an object with a method for each def. With `name=`, a layer, as in release 0.1.1."""
    if mapping_options_factory is None:
        return TcUnit(lang, **settings)
    return TC(lang, mapping_options_factory, **settings)
