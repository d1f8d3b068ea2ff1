"""Calls through a class of sizes, held to the reference and to a compilation for the exact sizes."""

import ctypes
import mmap
import warnings

import numpy as np

import tc
from tests.programs.running import assert_agree

_libc = ctypes.CDLL(None)


def fenced(array):
    """A copy that ends, as nearly as alignment allows, at a page which cannot be read."""
    if not isinstance(array, np.ndarray) or not array.size or not array.flags.c_contiguous or array.base is not None:
        return array
    size = array.nbytes + -array.nbytes % 16
    room = size + -size % mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, room + mmap.PAGESIZE), np.uint8)
    assert not _libc.mprotect(ctypes.c_void_p(pages.ctypes.data + room), ctypes.c_size_t(mmap.PAGESIZE), 0)
    pages[:room] = 0xFF
    copy = pages[room - size :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def outcome(call, arguments):
    """The results and what became of the arguments, or the error; and the warnings."""
    arguments = [fenced(argument) for argument in arguments]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            results = call(*arguments)
            found = [*(results if isinstance(results, tuple) else [results]), *map(np.asarray, arguments)]
        except (tc.CompileError, tc.ArgumentError, tc.BoundsError) as error:
            found = error
    return found, [str(warning.message) for warning in caught]


def assert_alike(got, wanted, tolerance, what, messages=True):
    if isinstance(wanted, Exception) or isinstance(got, Exception):
        assert type(got) is type(wanted), f"{what}: {got!r}, not {wanted!r}"
        assert not messages or str(got) == str(wanted), what
        return
    for a, b in zip(got, wanted, strict=True):
        assert a.dtype == b.dtype, what
        assert_agree(a, b, tolerance, what)
