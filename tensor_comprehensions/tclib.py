"""The lower level of the last interface."""

from tc.compat.debug import (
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
from tc.compat.options import MappingOptions, TunerConfig
from tc.compat.tclib import CompilationCache, MappingOptionsCache, TcExecutor, Tuner, parse_defs

compile = TcExecutor

__all__ = [
    "CompilationCache",
    "MappingOptions",
    "MappingOptionsCache",
    "TcExecutor",
    "Tuner",
    "TunerConfig",
    "compile",
    "cuda_compiler",
    "debug_halide",
    "debug_lang",
    "debug_tc_mapper",
    "debug_tuner",
    "dump_cuda",
    "dump_ptx",
    "llvm_flags",
    "logtostderr",
    "nvcc_flags",
    "parse_defs",
]
