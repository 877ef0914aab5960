"""Pickles a job for a new interpreter with cloudpickle, in a form that dynamo can trace there.

Dynamo imports the module of each function that it follows, and reads the function's globals from that module. So code
that is pickled by value gets a module of its own name in the new interpreter, and that module's globals.
"""

from __future__ import annotations

import builtins
import importlib.machinery
import io
import linecache
import marshal
import os
import pickle
import sys
import types
from typing import Any

import cloudpickle


def dumps(value: Any) -> bytes:
    """Return what `pickle.loads` reads back in an interpreter with this one's import path."""
    modules = _modules_loaded_by_path()
    added = [module for module in modules if module.__name__ not in cloudpickle.list_registry_pickle_by_value()]
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.globals_ref |= {id(vars(module)): _Globals(module) for module in (*modules, sys.modules["__main__"])}
    for module in added:
        cloudpickle.register_pickle_by_value(module)
    try:
        pickler.dump(value)
    except Exception as error:  # An object's `__reduce__` may raise anything.
        raise pickle.PicklingError(f"{type(error).__name__}: {error}") from error
    finally:
        for module in added:
            cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue()


def _modules_loaded_by_path() -> list[types.ModuleType]:
    """List the modules that an import of their name would not find."""
    # pytest's finder answers for test files that a plain interpreter cannot import.
    finders = [finder for finder in sys.meta_path if not type(finder).__module__.startswith("_pytest")]
    found = []
    for name, module in list(sys.modules.items()):
        if type(module) is not types.ModuleType or module.__name__ != name or name == "__main__":
            continue
        if name.partition(".")[0] in sys.stdlib_module_names or not _is_python_file(vars(module).get("__file__")):
            continue
        parent = name.rpartition(".")[0]
        search = getattr(sys.modules.get(parent), "__path__", []) if parent else None
        spec = next(filter(None, (finder.find_spec(name, search) for finder in finders)), None)
        is_lost = spec is None or spec.origin != module.__file__
        if is_lost or (parent and not _can_be_imported(name.partition(".")[0], finders)):
            found.append(module)
    return found


def _is_python_file(path: Any) -> bool:
    return isinstance(path, str) and path.endswith(tuple(importlib.machinery.SOURCE_SUFFIXES))


def _can_be_imported(package: str, finders: list[Any]) -> bool:
    return any(finder.find_spec(package, None) for finder in finders)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):  # cloudpickle drops the file's name, by which a plan finds a function.
            path = value.co_filename
            return _code, (marshal.dumps(value), [] if os.path.exists(path) else linecache.getlines(path))
        return super().reducer_override(value)


def _code(data: bytes, lines: list[str]) -> types.CodeType:
    """Load a code object. `lines` is its source where no file has that, as in a notebook."""
    code = marshal.loads(data)
    if lines:
        linecache.cache[code.co_filename] = (sum(map(len, lines)), None, lines, code.co_filename)
    return code


class _Globals:
    """Unpickles as the globals of a module of the same name."""

    def __init__(self, module: types.ModuleType) -> None:
        self.name, self.file = module.__name__, vars(module).get("__file__")

    def __reduce__(self) -> tuple[Any, ...]:
        return _globals_of, (self.name, self.file)


def _globals_of(name: str, file: str | None) -> dict[str, Any]:
    parent = name.rpartition(".")[0]
    if parent and parent not in sys.modules:
        _globals_of(parent, None)
    scope = vars(sys.modules.setdefault(name, types.ModuleType(name)))
    scope.setdefault("__builtins__", vars(builtins))
    if file:
        scope["__file__"] = file
    return scope
