"""Recursion that does not use Python's stack, for passes that follow calls and loops 200 levels down."""

from collections.abc import Generator, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

# Where it would call another descent it yields that one, and is sent what it returns.
Descent = Generator[Any, Any, T]


def drive(descent: Descent[T]) -> Generator[Any, None, T]:
    """Runs `descent`, passing on whatever is yielded that is not itself a descent."""
    stack: list[Descent[Any]] = [descent]
    answer: Any = None
    while stack:
        try:
            request = stack[-1].send(answer)
        except StopIteration as finished:
            stack.pop()
            answer = finished.value
            continue
        answer = None
        if isinstance(request, Generator):
            stack.append(request)
        else:
            yield request
    result: T = answer
    return result


def finish(descent: Descent[T]) -> T:
    """What `descent` returns."""
    steps: Iterator[Any] = drive(descent)
    while True:
        try:
            next(steps)
        except StopIteration as finished:
            result: T = finished.value
            return result
