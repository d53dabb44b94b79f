"""The structure of a live function's code, as a text that is the same on every supported Python.

Bytecode differs between Pythons, so the structure is read from the source. The file may have changed since it was
imported, so it is compiled again, and counts only where that gives the very code that is running.
"""

import ast
import dis
import inspect
import linecache
import warnings
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any, NamedTuple

_NOT_STRUCTURE = {"annotation", "returns", "type_comment", "type_params", "ctx", "kind", "simple"}
_HOLD_A_VARIABLE = {(ast.Name, "id"), (ast.arg, "arg"), (ast.FunctionDef, "name"), (ast.ExceptHandler, "name")}
_BYTECODE = ("code", "names", "varnames", "freevars", "cellvars", "argcount", "posonlyargcount", "kwonlyargcount")


class Source(NamedTuple):
    structure: str  # Without comments, docstrings, annotations, decorators, defaults and local names.
    outer_names: frozenset[str]  # The other names in it: globals, builtins and variables of an enclosing function.
    node: ast.FunctionDef


def source_of(function: FunctionType) -> Source | None:
    """None for a lambda, and for a function whose source is gone or is no longer what runs."""
    code = function.__code__
    for _ in range(2):
        if source := _source("".join(linecache.getlines(code.co_filename, function.__globals__)), code):
            return source
        linecache.checkcache(code.co_filename)  # The module may have been reloaded from a newer file.
    return None


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


@lru_cache(maxsize=1024)
def _source(text: str, live: CodeType) -> Source | None:
    try:
        tree, whole = _compiled(text)
    except (SyntaxError, ValueError):
        return None
    # A notebook compiles each statement alone, and the imports beside a function change its bytecode.
    near = [node for node in tree.body if live.co_firstlineno <= (node.end_lineno or 0)][:1]
    for module in (whole, None):
        for code in nested_code(module or _compile(ast.Module(near, []))):
            if code.co_name == live.co_name and _behaviour(code) == _behaviour(live):
                return next((_describe(node, live) for node in _definitions(tree) if _defines(node, code)), None)
    return None


@lru_cache(maxsize=8)
def _compiled(text: str) -> tuple[Any, CodeType]:
    return _compile(text, ast.PyCF_ONLY_AST), _compile(text)


def _compile(source: Any, flags: int = 0) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The import has already complained of any bad escape sequence.
        return compile(source, "", "exec", flags, dont_inherit=True)


def _definitions(node: Any) -> Iterator[ast.FunctionDef]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef):
            yield child
        if isinstance(child, ast.stmt | ast.ExceptHandler):
            yield from _definitions(child)


def _defines(node: ast.FunctionDef, code: CodeType) -> bool:
    parts: list[Any] = [node, *node.decorator_list]
    return node.name == code.co_name and min(part.lineno for part in parts) == code.co_firstlineno


def _behaviour(constant: Any) -> Any:
    """All of a code object but its place in the file."""
    if not isinstance(constant, CodeType):
        return type(constant), constant if isinstance(constant, frozenset) else repr(constant)
    fields = [getattr(constant, f"co_{name}", None) for name in (*_BYTECODE, "exceptiontable")]
    return fields, constant.co_flags & 0xFF & ~inspect.CO_NESTED, [*map(_behaviour, constant.co_consts)]


def _describe(function: ast.FunctionDef, code: CodeType) -> Source:
    arguments = function.args
    # Callers may pass these by name, so their names are part of the behaviour.
    named = {one.arg for one in arguments.kwonlyargs + arguments.args[::-1][: len(arguments.defaults)]}
    outer = {*code.co_freevars, *(name for part in nested_code(code) for name in _global_names(part))}
    renamed = {name for part in nested_code(code) for name in part.co_varnames + part.co_cellvars} - outer - named
    numbers: dict[str, int] = {}
    mentioned: set[str] = set()

    def dump(node: Any) -> Any:
        if isinstance(node, list):
            return [dump(item) for item in node if not _says_nothing(item, node)]
        if isinstance(node, ast.Constant):
            return ascii(node.value)
        if isinstance(node, ast.AnnAssign):
            return dump(ast.Assign([node.target], node.value))  # type: ignore[arg-type]
        if not isinstance(node, ast.AST):
            return node
        fields = {}
        for name, value in ast.iter_fields(node):
            if (type(node), name) in _HOLD_A_VARIABLE:
                mentioned.add(value)
                value = numbers.setdefault(value, len(numbers)) if value in renamed else value
            if name not in _NOT_STRUCTURE and value is not None and value != []:
                fields[name] = dump(value)
        return type(node).__name__, fields

    parameters = {name: value for name, value in ast.iter_fields(arguments) if "defaults" not in name}
    structure = repr([[(name, dump(value)) for name, value in parameters.items()], dump(function.body)])
    return Source(structure, frozenset(mentioned & outer), function)


def _global_names(code: CodeType) -> Iterator[str]:
    return (step.argval for step in dis.get_instructions(code) if step.opname.endswith(("_GLOBAL", "_NAME")))


def _says_nothing(node: Any, siblings: list[Any]) -> bool:
    """A docstring, a bare annotation, or the empty text that some Pythons put into an f-string."""
    if isinstance(node, ast.Constant):
        return node.value == "" and any(isinstance(sibling, ast.FormattedValue) for sibling in siblings)
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_docstring or (isinstance(node, ast.AnnAssign) and node.value is None)
