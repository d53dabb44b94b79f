"""What a piece of code can read besides its arguments, from its bytecode. This needs no source."""

import dis
import sys
from enum import Enum, auto
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

# Their code is taken as it comes, so long as nobody has replaced it.
LIBRARIES = {*sys.stdlib_module_names, "torch", "torchvision", "triton", "numpy", "scipy", "cv2", "PIL"}
LIBRARIES |= {"typing_extensions", "packaging", "sympy"}  # PyTorch calls these.
_OURS = {"yolo11_fast", "yolo11_kernels"}
_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR")
_NOT_STEPS = ("EXTENDED_ARG", "PUSH_NULL", "PRECALL", "NOP")


class Start(Enum):
    GLOBAL = auto()
    CLOSURE = auto()
    FIRST_ARGUMENT = auto()  # `self`, in a method.


class Path(NamedTuple):
    start: Start
    names: tuple[str, ...]  # The variable, then its attributes: ("self", "hyp", "box").


class Reads(NamedTuple):
    paths: frozenset[Path]
    loose: frozenset[str]  # Attributes that it takes from other values. "*" if it may take any.
    imports: frozenset[str]


def is_library(module_name: Any) -> bool:
    package = str(module_name).partition(".")[0]
    return package in LIBRARIES or package in _OURS


@lru_cache(maxsize=1024)
def reads_of(code: CodeType) -> Reads:
    """Includes the functions and comprehensions that are written inside `code`."""
    first = code.co_varnames[0] if code.co_argcount else None
    starts: dict[Any, Start] = dict.fromkeys(code.co_freevars, Start.CLOSURE)
    starts[first] = Start.FIRST_ARGUMENT
    steps = [step for step in dis.get_instructions(code) if step.opname not in _NOT_STEPS or step.is_jump_target]
    steps += steps[-1:] * 3  # Code ends with no load, so looking ahead stops there.
    paths: set[Path] = set()
    loose: set[str] = set()
    imports: set[str] = set()
    place = 0
    while place < len(steps) - 3:
        step, before, place = steps[place], steps[place - 1], place + 1
        if step.opname in _ATTRIBUTE:
            loose.add("*" if step.argval == "__dict__" else step.argval)
        elif step.opname in ("IMPORT_NAME", "IMPORT_FROM"):
            (imports if step.opname == "IMPORT_NAME" else loose).add(step.argval)
        if not (step.opname.endswith(("_GLOBAL", "_DEREF")) or "LOAD_FAST" in step.opname):
            continue
        # From Python 3.13 on, one instruction may load two variables.
        *others, name = step.argval if isinstance(step.argval, tuple) else [step.argval]
        names = [name]
        while steps[place].opname in _ATTRIBUTE and not steps[place].is_jump_target:
            names, place = [*names, steps[place].argval], place + 1
        if before.argval in ("getattr", "hasattr") and before.opname == "LOAD_GLOBAL":
            names.append(_literal_name(steps[place : place + 3]))
        if "__dict__" in names or "*" in names or name in ("vars", "globals"):
            loose.add("*")
            names = names[: next((at for at, one in enumerate(names) if one in ("__dict__", "*")), None)]
        start = Start.GLOBAL if step.opname.endswith("_GLOBAL") else starts.get(name)
        if start is None:
            loose.update(names[1:])
        elif steps[place].opname != "LOAD_SUPER_ATTR":
            paths.add(Path(start, tuple(names)))
        if first in others:
            paths.add(Path(Start.FIRST_ARGUMENT, (str(first),)))
    for inner in (reads_of(constant) for constant in code.co_consts if isinstance(constant, CodeType)):
        loose, imports = loose | inner.loose, imports | inner.imports
        for start, inner_names in inner.paths:
            if start is Start.GLOBAL or (start is Start.CLOSURE and inner_names[0] in starts):
                paths.add(Path(start if start is Start.GLOBAL else starts[inner_names[0]], inner_names))
            else:
                loose.update(inner_names[1:])
    return Reads(frozenset(paths), frozenset(loose), frozenset(imports))


def _literal_name(steps: list[dis.Instruction]) -> str:
    """The name in `getattr(owner, "name")` or `getattr(owner, "name", default)`, given the steps after the owner."""
    name, second, third = steps
    is_whole = second.opname.startswith("CALL") or (second.opname[:4], third.opname[:4]) == ("LOAD", "CALL")
    return name.argval if name.opname == "LOAD_CONST" and isinstance(name.argval, str) and is_whole else "*"
