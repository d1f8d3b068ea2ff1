"""The interface of release 0.1.1: `define(lang, name=...)` gives a layer."""

from __future__ import annotations

import functools
import os
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tc import forks
from tc.compat import files
from tc.compat.entry import Entry, detached, listed, signature
from tc.compat.options import TUNER_SETTINGS, MappingOptions, TunerConfig, native
from tc.diagnostics import ArgumentError
from tc.options import Options

_SETTINGS = ("cache", "options", "outputs", "reorder_function", *TUNER_SETTINGS)
_INJECTION = ("inject_kernel", "cuda_code", "grid", "block")


def _checked(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    for name in settings:
        if name in _INJECTION:
            raise ArgumentError(f"{name}= is not supported: leave it out, and the def is compiled instead")
        if name not in _SETTINGS:
            raise ArgumentError(f"there is no setting named {name}; they are {', '.join(_SETTINGS)}")
    return settings


def _formatted(lang: str, constants: Mapping[str, Any]) -> str:
    try:
        return lang.format(**constants)
    except (KeyError, IndexError, ValueError) as error:
        rule = "each {name} needs a value in constants, and a def's own braces are doubled: {{ and }}"
        raise ArgumentError(f"cannot put the constants into the source ({error!r}); {rule}") from None


def _tensor(value: Any) -> Any:
    """`autotune` takes a shape in the place of a float tensor."""
    if not isinstance(value, tuple):
        return value
    torch = forks.imported("torch")
    return torch.randn(value, device="cuda" if torch.cuda.is_available() else "cpu")


class _Pass:
    """The forward or the backward def of a layer. `options=` may be a pair, and each has its own file."""

    def __init__(self, entry: Entry, is_backward: bool) -> None:
        self.entry = entry
        self._is_backward = is_backward
        self._loaded: dict[Hashable, Options | None] = {}

    def _file(self, settings: Mapping[str, Any], suffix: str) -> Path | None:
        cache = settings.get("cache")
        if not cache or cache is True:  # tuning is always remembered
            return None
        return Path(f"{os.fspath(cache)}{'_backward' * self._is_backward}{suffix}")

    def options(self, inputs: Sequence[Any], settings: Mapping[str, Any]) -> Options | None:
        given, file = settings.get("options"), self._file(settings, ".options")
        if given is not None:
            is_pair = isinstance(given, list | tuple) and len(given) == 2
            return native(given[self._is_backward] if is_pair else given)
        if file is None:
            return None
        key = (file, signature(inputs))
        if key not in self._loaded:
            self._loaded[key] = native(files.load(file, self.entry, inputs))
        return self._loaded[key]

    def run(self, inputs: Sequence[Any], settings: Mapping[str, Any], outputs: Any = None) -> list[Any]:
        return self.entry.run(inputs, outputs, self.options(inputs, settings))

    def tune(self, inputs: Sequence[Any], settings: Mapping[str, Any]) -> MappingOptions:
        config = TunerConfig()
        config.given.update(settings)
        best = self.entry.tune(inputs, self.options(inputs, settings), config)
        self._loaded.clear()
        if (file := self._file(settings, ".options")) and best.native:
            files.store(file, self.entry, inputs, best.native)
            # Scripts look for this file to see whether they have tuned.
            files.write(file.with_suffix(".cuda"), self.entry.function.compile(*inputs, options=best.native).source)
        return best


class Layer:
    """One def, callable on tensors. With `training`, the def named `backward` gives its gradients."""

    def __init__(
        self,
        lang: str,
        name: str | None = None,
        constants: Mapping[str, Any] | None = None,
        training: bool = False,
        backward: str | None = None,
        **settings: Any,
    ) -> None:
        if name is None:
            raise ArgumentError("define needs name=, the def to run, or an options factory; or use `import tc`")
        if training and backward is None:
            raise ArgumentError("training=True needs backward=, the name of the def that gives the gradients")
        self.lang = _formatted(lang, constants) if constants else lang
        self._settings = _checked(settings)
        self._forward = _Pass(Entry(self.lang, name), is_backward=False)
        self._backward = _Pass(Entry(self.lang, backward), is_backward=True) if training and backward else None

    def __call__(self, *inputs: Any, **settings: Any) -> Any:
        """Takes `options`, `cache`, `outputs` and `reorder_function`. Several results come back as a list."""
        settings = {**_checked(settings), **self._settings}
        if self._backward is None or not any(getattr(value, "requires_grad", False) for value in inputs):
            results = self._forward.run(inputs, settings, settings.get("outputs"))
        else:
            with forks.postponed():
                from tc.compat.autograd import Paired  # only training needs PyTorch

            def forward(*values: Any) -> list[Any]:
                return [result.detach() for result in self._forward.run(values, settings, settings.get("outputs"))]

            backward = functools.partial(self._gradients, len(inputs), settings)
            results = listed(Paired.apply(forward, backward, *inputs))
        return results[0] if len(results) == 1 else results

    def _gradients(self, count: int, settings: Mapping[str, Any], *values: Any) -> list[Any]:
        assert self._backward is not None
        return self._backward.run(_backward_inputs(values[:count], values[count:], settings), settings)

    def autotune(self, *inputs: Any, **settings: Any) -> MappingOptions | list[MappingOptions]:
        """The best options, which later calls use; with `training`, those of both defs."""
        settings = {**_checked(settings), **self._settings}
        tensors = detached([_tensor(value) for value in inputs])
        best = self._forward.tune(tensors, settings)
        if self._backward is None:
            return best
        results = self._forward.entry.run(tensors, None, best.native)  # they stand in for their gradients
        return [best, self._backward.tune(_backward_inputs(tensors, results, settings), settings)]


def _backward_inputs(inputs: Sequence[Any], cotangents: Sequence[Any], settings: Mapping[str, Any]) -> list[Any]:
    reorder = settings.get("reorder_function") or list
    return [*inputs, *reorder(list(cotangents))]
