"""Pickle a model for a fresh interpreter, with the classes and functions that it could not import there.

Those are the ones defined in `__main__`, inside a function, or in a module that was loaded by its path.
"""

from __future__ import annotations

import abc
import builtins
import enum
import functools
import importlib
import importlib.machinery
import linecache
import marshal
import pickle
import sys
import types
from collections.abc import Iterator
from typing import IO, Any

_MADE_BY_TYPE = ("__dict__", "__weakref__", "_abc_impl", "__abstractmethods__")


def dump(value: Any, file: IO[bytes]) -> None:
    """Write what `pickle.load` reads back."""
    _Pickler(file).dump(value)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType):
            return _reduce_module(value)
        if isinstance(value, types.FunctionType) and not _has_address(value):
            return _reduce_function(value)
        if isinstance(value, type) and value.__module__ != "builtins" and not _has_address(value):
            return _reduce_class(value)
        if isinstance(value, types.MethodType):  # by name, a patched method would be looked up on the class
            return _method, (value.__func__, value.__self__)
        if isinstance(value, types.CodeType):
            return _code, (marshal.dumps(value), _unsaved_source(value.co_filename))
        if isinstance(value, (staticmethod, classmethod)):
            return type(value), (value.__func__,)
        if isinstance(value, property):
            return property, (value.fget, value.fset, value.fdel)
        if isinstance(value, functools.cached_property):
            return functools.cached_property, (value.func,), {"attrname": value.attrname}
        if isinstance(value, types.MappingProxyType):
            return dict, (dict(value),)
        if type(value).__module__ == "dataclasses" and (name := _name_in(sys.modules["dataclasses"], value)):
            return getattr, (sys.modules["dataclasses"], name)  # markers that are compared by identity
        return NotImplemented


def _name_in(module: types.ModuleType, value: Any) -> str | None:
    return next((name for name, member in vars(module).items() if member is value), None)


def _is_importable(name: str | None) -> bool:
    """Whether a fresh interpreter with this one's path finds the same module."""
    top = (name or "__main__").partition(".")[0]
    module = sys.modules.get(top)
    if top == "__main__" or module is None or name not in sys.modules:
        return False
    spec = _find(top, tuple(sys.path))
    if spec is None or not spec.has_location:
        return spec is not None and (name == top or _is_in_namespace(name or ""))
    return spec.origin == getattr(module, "__file__", None)


def _is_in_namespace(name: str) -> bool:
    parent = sys.modules.get(name.rpartition(".")[0])
    return importlib.machinery.PathFinder.find_spec(name, list(getattr(parent, "__path__", []))) is not None or (
        name.partition(".")[0] in sys.stdlib_module_names
    )


@functools.cache
def _find(name: str, path: tuple[str, ...]) -> importlib.machinery.ModuleSpec | None:
    # pytest's finder answers for test files that a plain interpreter cannot import.
    finders = [finder for finder in sys.meta_path if not type(finder).__module__.startswith("_pytest")]
    return next(filter(None, (finder.find_spec(name, None) for finder in finders)), None)


def _has_address(value: Any) -> bool:
    if not _is_importable(value.__module__):
        return False
    found = sys.modules[value.__module__]
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)  # type: ignore[assignment]
    return found is value


def _reduce_module(module: types.ModuleType) -> Any:
    if _is_importable(module.__name__):
        return importlib.import_module, (module.__name__,)
    members = {name: value for name, value in vars(module).items() if not name.startswith("__")}
    return _stand_in, (module.__name__, getattr(module, "__file__", None)), members


def _stand_in(name: str, file: str | None) -> types.ModuleType:
    """Dynamo imports the module of each function that it follows, so one of that name must exist."""
    module = sys.modules.setdefault(name, types.ModuleType(name))
    vars(module).setdefault("__builtins__", vars(builtins))
    if file:
        module.__file__ = file
    if parent := name.rpartition(".")[0]:
        if parent not in sys.modules:
            _stand_in(parent, None)
    return module


def _reduce_function(function: types.FunctionType) -> Any:
    scope = function.__globals__
    home = scope.get("__name__") or "__main__"
    importable = _is_importable(home) and vars(sys.modules[home]) is scope
    used = {} if importable else {name: scope[name] for name in _names(function.__code__) if name in scope}
    kept = ("__module__", "__name__", "__qualname__", "__defaults__", "__kwdefaults__", "__dict__")
    state = (used, {name: getattr(function, name) for name in kept})
    # Cells come empty and are filled later, since one may hold the function's own class.
    cells = function.__closure__ or ()
    arguments = (function.__code__, home, importable, scope.get("__file__"), len(cells))
    contents = {index: cell.cell_contents for index, cell in enumerate(cells) if cell != types.CellType()}
    return _function, arguments, (*state, contents), None, None, _fill_function


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _function(code: types.CodeType, home: str, importable: bool, file: str | None, cells: int) -> Any:
    module = importlib.import_module(home) if importable else _stand_in(home, file)
    return types.FunctionType(code, vars(module), closure=tuple(types.CellType() for _ in range(cells)))


def _fill_function(function: types.FunctionType, state: Any) -> None:
    used, attributes, contents = state
    function.__globals__.update(used)
    for name, value in attributes.items():
        setattr(function, name, value)
    for index, value in contents.items():
        function.__closure__[index].cell_contents = value  # type: ignore[index]


def _reduce_class(cls: type) -> Any:
    if isinstance(cls, enum.EnumMeta):
        options: Any = cls.__members__
        return cls.__bases__[-1], (cls.__name__, {name: option.value for name, option in options.items()})
    slots = vars(cls).get("__slots__", ())
    members = {name: v for name, v in vars(cls).items() if name not in _MADE_BY_TYPE and name not in slots}
    head = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    head |= {name: members.pop(name) for name in ("__slots__", "__annotations__") if name in members}
    return _class, (type(cls), cls.__name__, cls.__bases__, head), members, None, None, _fill_class


def _class(meta: type, name: str, bases: tuple[type, ...], head: dict[str, Any]) -> type:
    if head["__module__"] not in sys.modules:
        _stand_in(head["__module__"], None)
    return meta(name, bases, head)


def _fill_class(cls: type, members: dict[str, Any]) -> None:
    for name, member in members.items():
        setattr(cls, name, member)
    abc.update_abstractmethods(cls)


def _unsaved_source(path: str) -> list[str]:
    return linecache.getlines(path) if path.startswith("<") else []


def _code(data: bytes, lines: list[str]) -> types.CodeType:
    code = marshal.loads(data)
    if lines:
        linecache.cache[code.co_filename] = (sum(map(len, lines)), None, lines, code.co_filename)
    return code


def _method(function: Any, owner: Any) -> types.MethodType:
    return types.MethodType(function, owner)
