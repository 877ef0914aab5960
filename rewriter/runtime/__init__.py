"""What rewritten code calls, as `rt`. It needs torch alone, and in eager mode each helper is plain Python.

A helper's module is imported when the helper is first used, so code that needs no emulation never imports it.
Packages and diffs carry a copy in one file, so public top-level names are unique across these modules.
"""

import importlib
import sys
import types
from typing import Any

from rewriter.runtime.aliases import ALIASES, PICKLED_CLASSES, current_name
from rewriter.runtime.names import HOMES

__all__ = sorted([*HOMES, *ALIASES])


def __getattr__(name: str) -> Any:
    current = current_name(name)
    if current not in HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    helper = globals()[name] = getattr(importlib.import_module(f"{__name__}.{HOMES[current]}"), current)
    return helper


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


class _FormerModule(types.ModuleType):
    """Resolves a class by the module path under which an earlier release pickled it."""

    def __init__(self, former: str, home: str, name: str) -> None:
        super().__init__(f"{__name__}.{former}")
        self._home, self._name = home, name

    def __getattr__(self, name: str) -> Any:
        if name != self._name:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{self._home}"), name)


# These are not files: importing a submodule named `recurrent` would replace the helper of that name.
sys.modules.update(
    {f"{__name__}.{former}": _FormerModule(former, *place) for former, place in PICKLED_CLASSES.items()}
)
