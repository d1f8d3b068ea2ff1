"""Runs compilers side by side. `concurrent.futures` would refuse work once the main thread has ended."""

import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

Source = TypeVar("Source")
Built = TypeVar("Built")


def build_all(build: Callable[[Source], Built], sources: Sequence[Source], threads: int) -> list[Built]:
    """In order. The caller is one of the threads, and raises the first failure."""
    pending = iter(list(enumerate(sources)))
    built: dict[int, Built] = {}
    failures: list[BaseException] = []

    def work() -> None:
        try:
            for n, source in pending:
                if not failures:
                    built[n] = build(source)
        except BaseException as failure:
            failures.append(failure)

    others = [threading.Thread(target=work) for _ in range(min(threads, len(sources)) - 1)]
    for other in others:
        other.start()
    work()
    for other in others:
        other.join()
    if failures:
        raise failures[0]
    return [built[n] for n in range(len(sources))]
