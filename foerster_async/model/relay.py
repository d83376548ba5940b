"""Awaiting a coroutine while seeing what it waits for."""

import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any


@types.coroutine
def relay(
    run: Coroutine[Any, Any, Any],
    intercept: Callable[[Any], bool],
    value: Any = None,
    error: BaseException | None = None,
) -> Generator[Any, Any, Any]:
    """Resume `run` with `value` or `error`, and await it up to a signal that `intercept` takes.

    Gives that signal, or None once `run` has ended. All other signals pass to the event loop.
    """
    while True:
        try:
            signal = run.send(value) if error is None else run.throw(error)
        except StopIteration:
            return None
        if intercept(signal):
            return signal
        try:
            value, error = (yield signal), None
        except BaseException as thrown:
            error = thrown
