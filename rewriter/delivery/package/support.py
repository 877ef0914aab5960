"""Puts the rewritten classes and functions of this package in the place of the stock ones. From trace-rewriter.

Nothing outside the package is changed, so other models in the process keep their stock code.
"""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

import transformers.modeling_utils
import transformers.models.auto.modeling_auto

from rewriter.delivery.plans.carried import inherited_replacement, replacement_for, setting_holds

_CLASSES: dict[type, type] = {}
_FUNCTIONS: list[tuple[Any, Any]] = []

# transformers answers these from the name or the text of a class's module. For a class that it takes for custom code
# it skips checkpoint conversion, and loads wrong weights with no error.
_ASKED_OF_THE_STOCK_CLASS = (
    "is_custom_code",
    "can_generate",
    "_can_set_attn_implementation",
    "_can_set_experts_implementation",
)


def replaces(cls: Any) -> Any:
    """Mark a class whose first base is the stock class. Modules of that class get this one."""
    stock = cls.stock_class = cls.__bases__[0]
    _CLASSES[stock] = cls
    for name in _ASKED_OF_THE_STOCK_CLASS:
        if hasattr(stock, name):
            setattr(cls, name, staticmethod(getattr(stock, name)))
    return cls


def stock_class_of(cls: Any) -> Any:
    """Return the class that the stock code expects from `type(module)`."""
    if cls is type:  # As in `map(type, layers)`.
        return lambda instance: stock_class_of(type(instance))
    return getattr(cls, "stock_class", cls)


def check_settings(module: Any, settings: dict[str, tuple[Any, ...]]) -> None:
    """Raise if an attribute that the edits rest on has none of the values for which they were made."""
    for path, allowed in settings.items():
        if not setting_holds(module, path.split("."), allowed):
            raise RuntimeError(
                f"`{path}` of {type(module).__name__} has changed, and an edit of this package rests on it: "
                "rewrite again, with rewriter.rewrite on the stock model"
            )


def redirect(original: Any, replacement: Any) -> None:
    """Make `rewritten` give `replacement` for `original`."""
    _FUNCTIONS.append((getattr(original, "__func__", original), getattr(replacement, "__func__", replacement)))


def rewritten(callee: Callable[..., Any]) -> Callable[..., Any]:
    """Return the package's version of a function that comes from a table, an argument or a helper object."""
    return replacement_for(callee, _FUNCTIONS)


def inherited(home: type, instance: Any, name: str) -> Callable[..., Any]:
    """Return the package's version of `super(home, instance).name`."""
    return inherited_replacement(rewritten, home, instance, name)


class Traceable:
    """The base of the classes that users load. The stock code builds the model, and its modules then change class."""

    stock_class: Any

    def __init__(self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        own, stock = type(self), self.stock_class
        if Traceable in own.__bases__:  # A rewritten method must not run before `finish_init` has.
            self.__class__ = stock
        _leave_auto_classes()
        stock.__init__(self, config, *args, **kwargs)
        _change_class(self, own)
        classes = _CLASSES | {entry.stock_class: entry for entry in Traceable.__subclasses__()}
        for module in self.modules():
            _change_class(module, classes.get(type(module), type(module)))
        _finish(self)
        self.prepare_export()

    def prepare_export(self: Any) -> None:
        """Register what torch.export needs to know of the model's inputs and outputs."""

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        _leave_auto_classes()
        loaded = super().from_pretrained(*args, **kwargs)  # type: ignore[misc]
        # The model was built on the meta device, where no buffer can be added.
        _finish(loaded[0] if isinstance(loaded, tuple) else loaded)
        return loaded


def _leave_auto_classes() -> None:
    """Keep later loads of this model type stock. Older releases of transformers give them the package's class."""
    for auto in vars(transformers.models.auto.modeling_auto).values():
        added = getattr(getattr(auto, "_model_mapping", None), "_extra_content", {})
        for config, cls in list(added.items()):
            if Traceable in getattr(cls, "__mro__", ()) and config.__module__.startswith("transformers."):
                del added[config]


def _change_class(module: Any, new: type) -> None:
    old = type(module)
    if new is old:
        return
    module.__class__ = new
    # What `output_hidden_states` records is filed under the name of the class that was built.
    recorded = getattr(transformers.modeling_utils, "_CAN_RECORD_REGISTRY", {})
    if str(old) in recorded:
        dict.__setitem__(recorded, str(new), dict.__getitem__(recorded, str(old)))
    for name, value in list(vars(module).items()):
        if isinstance(value, types.MethodType) and value.__self__ is module:
            if value.__func__ is getattr(old, value.__name__, None):
                vars(module)[name] = types.MethodType(getattr(new, value.__name__), module)


def _finish(model: Any) -> None:
    for module in model.modules():
        cls = _CLASSES.get(getattr(type(module), "stock_class", type(None)))
        if cls is not None and "finish_init" in vars(cls):
            vars(cls)["finish_init"](module)
