"""Notices the two things in the user's code that no stand-in can: `is`, and `except`."""

import contextlib
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from foerster_async.compiler.bytecode import UserCode, compares_identity, guarded_lines
from foerster_async.compiler.tracing.escape import Escape


class Watch:
    """A trace function, which Python keeps for one thread only."""

    def __init__(self, user_code: UserCode) -> None:
        self.saw_identity = False
        self._user_code = user_code
        self._guarded: dict[CodeType, frozenset[int]] = {}

    @contextlib.contextmanager
    def watching(self, on: bool = True) -> Iterator[None]:
        before = sys.gettrace()
        sys.settrace(self._on_call if on else None)
        try:
            yield
        finally:
            sys.settrace(before)

    def _on_call(self, frame: FrameType, *_: Any) -> Any:
        code = frame.f_code
        guarded = self._guarded.get(code)
        if guarded is None:
            owned = self._user_code.owns(code.co_filename)
            guarded = self._guarded[code] = guarded_lines(code) if owned else frozenset()
            self.saw_identity |= owned and compares_identity(code)
        return self._on_line if guarded else None

    def _on_line(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "line" and frame.f_lineno in self._guarded[frame.f_code]:
            raise Escape(
                "An `except` is a branch that the trace cannot see.",
                "Test the condition with `if`, or move the `try` into a function run by call().",
            )
        return self._on_line
