"""From a function object to its source."""

from __future__ import annotations
import __future__

import ast
import copy
import functools
import linecache
import types
from collections.abc import Collection

from rewriter.errors import UsageError
from rewriter.sources.files import plain_newlines
from rewriter.sources.module import SourceFunction, SourceModule


def source_text(function: types.FunctionType) -> str:
    """Return the text of the file or notebook cell that defines `function`, or `""` if there is none."""
    return plain_newlines("".join(linecache.getlines(function.__code__.co_filename, function.__globals__)))


def source_of(function: types.FunctionType) -> SourceFunction | None:
    """Return the source of a function, or `None` for a lambda and where the source is missing or outdated."""
    found = _look_up(function)
    if found is None:
        linecache.checkcache(function.__code__.co_filename)  # The file may have been edited and imported again.
        found = _look_up(function)
    return found


def _look_up(function: types.FunctionType) -> SourceFunction | None:
    code = function.__code__
    lines = linecache.getlines(code.co_filename, function.__globals__)
    index = _index("".join(lines), code.co_filename, function.__globals__.get("__name__", ""))
    found = index.get((code.co_firstlineno, code.co_name))
    return found if found is not None and _describes(found, code) else None


@functools.lru_cache(maxsize=64)
def _index(text: str, path: str, name: str) -> dict[tuple[int, str], SourceFunction]:
    try:
        module = SourceModule(plain_newlines(text), path, name)
    except UsageError:
        return {}
    return {(function.first_line, function.node.name): function for function in module.functions.values()}


@functools.lru_cache(maxsize=2048)
def _describes(source: SourceFunction, code: types.CodeType) -> bool:
    """Return whether `source` matches `code` in names and constants. Bytecode varies with what surrounds it."""
    loaded = _vocabulary(code)
    if any(isinstance(word, str) and word.startswith("@py") for word in loaded):
        return True  # pytest rewrites the assertions in test modules.
    return _vocabulary(compile_definition(source.node, code, code.co_freevars, code.co_filename)) == loaded


def _vocabulary(code: types.CodeType) -> set[object]:
    words: set[object] = {*code.co_names, *code.co_varnames, *code.co_freevars, *code.co_cellvars}
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            words |= _vocabulary(constant)
        elif isinstance(constant, (int, float)):
            words.add(repr(constant))
    return words


def compile_definition(
    node: ast.FunctionDef, like: types.CodeType, free: Collection[str], path: str
) -> types.CodeType:
    """Compile one `def`, with `free` as closure variables. Its decorators and defaults are not evaluated."""
    scopes = like.co_qualname.split(".")[:-1]
    classes = [name for name, after in zip(scopes, [*scopes[1:], ""], strict=False) if "<locals>" not in (name, after)]
    # Private names are mangled by the nearest class, so one of the same name surrounds the definition.
    shell = f"class {classes[-1]}:\n  " if classes else "if True:\n  "
    names = ", ".join(name for name in free if name != "__class__")
    own_name = "pass" if node.name in free else f"global {node.name}"
    tree = ast.parse(f"{shell}def surroundings({names}):\n    {own_name}")
    bare = copy.copy(node)
    bare.decorator_list = []
    tree.body[0].body[0].body.append(bare)  # type: ignore[attr-defined]
    code = compile(tree, path, "exec", flags=like.co_flags & __future__.annotations.compiler_flag, dont_inherit=True)
    for _ in range(3 if classes else 2):
        code = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)][-1]
    return code.replace(co_qualname=like.co_qualname)
