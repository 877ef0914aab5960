"""Finds a proxy's value for the example inputs, by running the nodes behind it on fake tensors."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from rewriter.runtime.core.internals import static_fake_mode
from rewriter.runtime.core.untraceable import Untraceable

_FX_SPECIMENS: weakref.WeakKeyDictionary[Any, FxSpecimens] = weakref.WeakKeyDictionary()


class FxSpecimens:
    """The fake value of each node of one graph. They are kept apart from it, so that it can be copied and saved."""

    def __init__(self) -> None:
        self.mode = static_fake_mode()
        self.values: dict[str, Any] = {}

    @staticmethod
    def of(tracer: Any) -> FxSpecimens:
        if tracer.graph not in _FX_SPECIMENS:
            _FX_SPECIMENS[tracer.graph] = FxSpecimens()
        return _FX_SPECIMENS[tracer.graph]

    def describe(self, node: Any, shape: Sequence[int], dtype: torch.dtype, device: Any) -> None:
        if node.name not in self.values:
            with self.mode:
                self.values[node.name] = torch.empty(tuple(shape), dtype=dtype, device=device)

    def value(self, tracer: Any, wanted: Any) -> Any:
        pending = [wanted]
        while pending:  # A graph is far deeper than Python's stack.
            node = pending[-1]
            # A placeholder's argument is its default.
            inputs = [] if node.op == "placeholder" or node.name in self.values else node.all_input_nodes
            if missing := [other for other in inputs if other.name not in self.values]:
                pending += missing
            elif pending.pop().name not in self.values:
                self.values[node.name] = self._run(tracer, node)
        return self.values[wanted.name]

    def _run(self, tracer: Any, node: Any) -> Any:
        if node.op == "placeholder":
            return self._input(tracer, node)
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), lambda other: self.values[other.name])
        try:
            if node.op == "get_attr":
                return self._faked(_fx_member(tracer.root, node.target))
            if node.op == "call_method":
                function, args = getattr(args[0], node.target), args[1:]
            elif node.op == "call_module":
                function = self._twin(_fx_member(tracer.root, node.target))
            else:
                function = node.target
            with self.mode, torch.no_grad():
                return function(*args, **kwargs)
        except Exception as error:
            reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            raise Untraceable(f"`{node.name}` does not run on the shapes of the example inputs ({reason})") from error

    def _input(self, tracer: Any, node: Any) -> Any:
        # The tracer of transformers 4 brings examples of its own.
        example = getattr(tracer, "meta_args", {}).get(node.target)
        if not isinstance(example, torch.Tensor):
            raise Untraceable(f"nothing is known of the input `{node.target}`; give rewriter.rewrite example_inputs")
        self.describe(node, example.shape, example.dtype, fx_device_of(tracer.root))
        return self.values[node.name]

    def _faked(self, value: Any) -> Any:
        return self.mode.from_tensor(value) if isinstance(value, torch.Tensor) else value

    def _twin(self, module: Any) -> Any:
        """Copy `module` so that the tracer, which watches `Module.__call__` and `__getattr__`, does not see it."""
        if module is None:
            return None
        cls: Any = type(module)
        twin: Any = object.__new__(_fx_untraced_class(cls))
        members = {name: self._faked(t) for name, t in (*module._parameters.items(), *module._buffers.items())}
        children = {name: self._twin(child) for name, child in module._modules.items()}
        own = {name: copy.copy(item) if isinstance(item, list) else item for name, item in vars(module).items()}
        vars(twin).update({**own, **members, **children, "_modules": children, "_parameters": {}, "_buffers": {}})
        vars(twin).pop("forward", None)  # A hook's wrapper is bound to the real module.
        return twin


@functools.cache
def _fx_untraced_class(cls: type) -> type:
    return type(cls.__name__, (cls,), {"__call__": lambda self, *args, **kwargs: self.forward(*args, **kwargs)})


def _fx_member(root: Any, path: str) -> Any:
    for name in path.split("."):
        own = vars(root)
        root = next(t[name] for t in (own, own["_parameters"], own["_buffers"], own["_modules"]) if name in t)
    return root


def fx_device_of(module: torch.nn.Module) -> torch.device:
    return next((weight.device for weight in module.parameters()), torch.device("cpu"))


def fx_specimen(proxy: Any) -> Any:
    """Return the value of `proxy` for the example inputs, with fake tensors."""
    return FxSpecimens.of(proxy.tracer).value(proxy.tracer, proxy.node)
