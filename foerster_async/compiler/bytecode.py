"""What can be read off a function's code without running it."""

import builtins
import dis
import enum
import functools
import itertools
import os
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CodeType, FrameType, TracebackType
from typing import Any

from foerster_async.model.effects import Location
from foerster_async.model.handlers import may_await

_OWN_FOLDER = str(Path(__file__).parent.parent) + os.sep
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), "<frozen")


class UserCode:
    """Tells the simulator's own code from that of libraries."""

    def __init__(self, simulator: object) -> None:
        file = getattr(getattr(simulator, "__code__", None), "co_filename", "")
        # A simulator may itself be part of an installed package.
        folder = Path(file).parent
        in_package = _is_library(file) and (folder / "__init__.py").exists()
        self._home = str(folder) + os.sep if in_package else file or None

    def owns(self, file: str) -> bool:
        if file.startswith(_OWN_FOLDER):
            return False
        return not _is_library(file) or (self._home is not None and file.startswith(self._home))

    def line_of(self, frame: FrameType | None) -> Location | None:
        """The innermost line of the user's on a live stack."""
        while frame is not None and not self.owns(frame.f_code.co_filename):
            frame = frame.f_back
        return frame and Location(frame.f_code.co_filename, frame.f_lineno)

    def line_in(self, traceback: TracebackType | None) -> Location | None:
        """The innermost line of the user's in a traceback."""
        found = None
        for step in steps(traceback):
            if self.owns(file := step.tb_frame.f_code.co_filename):
                found = Location(file, step.tb_lineno)
        return found


class WithInstalledCode(UserCode):
    """Also owns installed packages, other than this one."""

    def owns(self, file: str) -> bool:
        return super().owns(file) or (_is_installed(file) and not file.startswith(_OWN_FOLDER))


def _is_library(file: str) -> bool:
    return file.startswith(_LIBRARY_FOLDERS) or _is_installed(file)


def _is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


def steps(traceback: TracebackType | None) -> Iterator[TracebackType]:
    while traceback is not None:
        yield traceback
        traceback = traceback.tb_next


def nested(code: CodeType) -> Iterator[CodeType]:
    """A code object and all those defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def names_in(code: CodeType) -> list[str]:
    """The global and attribute names that a function mentions."""
    return list(dict.fromkeys(name for inner in nested(code) for name in inner.co_names))


def waits(function: object) -> bool:
    """Whether a function, or a callable object, is async and has an `await` of its own."""
    while isinstance(function, functools.partial):
        function = function.func
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return code is not None and may_await(code)


def compares_identity(code: CodeType, namespace: Mapping[str, Any]) -> bool:
    """Whether it uses `is` where the answer may hang on a sampled flag, as no stand-in's can."""
    if code.co_qualname.startswith("__create_fn__"):  # written by `dataclasses`
        return False
    never_a_flag, owner = False, None
    for step in dis.get_instructions(code):
        if step.opname == "IS_OP" and not never_a_flag:
            return True
        if step.opname == "LOAD_GLOBAL":
            owner = namespace.get(step.argval, getattr(builtins, step.argval, True))
            never_a_flag = type(owner) is object or isinstance(owner, type | enum.Enum)
        elif step.opname == "LOAD_ATTR":
            never_a_flag, owner = isinstance(owner, enum.EnumType), None
        elif step.opname != "EXTENDED_ARG":
            # Python 3.14 asks whether `tuple`, `all` and `any` are still the builtins.
            constant = step.opname in ("LOAD_CONST", "LOAD_COMMON_CONSTANT")
            never_a_flag, owner = constant and step.argrepr not in ("True", "False"), None
    return False


def guarded_lines(code: CodeType) -> frozenset[int]:
    """The lines inside a `try` that has an `except`."""
    bytecode = dis.Bytecode(code)
    instructions = list(bytecode)
    position = {step.offset: index for index, step in enumerate(instructions)}
    lines = set()
    for entry in bytecode.exception_entries:  # type: ignore[attr-defined]
        handler = (step.opname for step in instructions[position[entry.target] :])
        names = list(itertools.takewhile(lambda name: name != "RERAISE", handler))
        catches = names[1:2] == ["POP_TOP"] or {"CHECK_EXC_MATCH", "CHECK_EG_MATCH"} & set(names)
        if names[:1] == ["PUSH_EXC_INFO"] and names[1:2] != ["WITH_EXCEPT_START"] and catches:
            lines |= {
                step.positions.lineno
                for step in instructions
                if entry.start <= step.offset < entry.end and step.positions
            }
    return frozenset(line for line in lines if line is not None)


def raised_by_statement(error: BaseException, user_code: UserCode) -> bool:
    """Whether the user's own `raise` or `assert` made this error."""
    *_, last = steps(error.__traceback__)
    code = last.tb_frame.f_code
    raising = dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return raising and user_code.owns(code.co_filename)
