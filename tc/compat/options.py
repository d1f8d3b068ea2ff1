"""The old objects of settings, with their chained setters."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tc.diagnostics import ArgumentError
from tc.options import Options

KINDS = ("naive", "pointwise", "mlp", "conv", "group_conv", "single_thread")
HINTS = (
    "fixParametersBeforeScheduling",
    "intraTileScheduleFusionStrategy",
    "mapToBlocks",
    "mapToThreads",
    "matchLibraryCalls",
    "maxSharedMemory",
    "outerScheduleFusionStrategy",
    "privateDepth",
    "scheduleFusionStrategy",
    "sharedDepth",
    "tile",
    "tileImperfectlyNested",
    "unroll",
    "unrollCopyShared",
    "usePrivateMemory",
    "useReadOnlyCache",
    "useSharedMemory",
)
TUNER_SETTINGS = (
    "crossover_rate",
    "devices",
    "generations",
    "gpus",
    "log_generations",
    "logtostderr",
    "mutation_rate",
    "number_elites",
    "pop_size",
    "proto",
    "restore_from_proto",
    "restore_number",
    "save_best_candidates_count",
    "seconds",
    "stderrthreshold",
    "threads",
    "tuner_min_launch_total_threads",
)
LEAST_SECONDS, MOST_SECONDS, SECONDS_A_CANDIDATE = 4.0, 30.0, 0.5

autotuner_settings = {"threads": 32, "generations": 1, "pop_size": 2}
small_sizes_autotuner_settings = {**autotuner_settings, "tuner_min_launch_total_threads": 1}


class _Chained:
    """Has a setter for each of `NAMES`."""

    NAMES: tuple[str, ...]

    def __init__(self) -> None:
        self.given: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in self.NAMES:
            raise AttributeError(f"{type(self).__name__} has no setting named {name}; it has {', '.join(self.NAMES)}")

        def setter(value: Any, *more: Any) -> _Chained:
            self.given[name] = (value, *more) if more else value
            return self

        return setter


class MappingOptions(_Chained):
    """Hints for the old mapper, which are ignored. The tuner's carry the `tc.Options` that it found, as `native`."""

    NAMES = HINTS

    def __init__(self, kind: str | Options = "naive") -> None:
        if not isinstance(kind, Options) and kind not in KINDS:
            raise ArgumentError(f"options are a tc.Options, or one of {', '.join(map(repr, KINDS))}, not {kind!r}")
        super().__init__()
        self.native = kind if isinstance(kind, Options) else None

    def __repr__(self) -> str:
        return f"MappingOptions({self.native or 'naive'!r})"

    toString = __repr__

    def serialize(self) -> bytes:
        return repr(self).encode()


def native(options: Any) -> Options | None:
    """Of anything that an old script could pass as options. `None` leaves the choice to the compiler."""
    if options is None:
        return None
    return (options if isinstance(options, MappingOptions) else MappingOptions(options)).native


class TunerConfig(_Chained):
    """Only `generations` and `pop_size` count: they set the time, unless `seconds` does."""

    NAMES = TUNER_SETTINGS

    def budget(self) -> float:
        candidates = self.given.get("generations", 25) * self.given.get("pop_size", 100)
        seconds: float = self.given.get("seconds", min(MOST_SECONDS, LEAST_SECONDS + SECONDS_A_CANDIDATE * candidates))
        return seconds
