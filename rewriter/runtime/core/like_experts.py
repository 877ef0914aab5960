"""Runs one expert's code for all experts, and finds out whether that gives what each would."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from rewriter.runtime.core.internals import hooks_of

_POINTWISE = frozenset(
    "add sub mul div truediv neg pow square sqrt rsqrt exp abs erf tanh sigmoid relu relu6 leaky_relu elu gelu silu "
    "mish softplus hardswish clamp clip to float type type_as clone contiguous linear dim".split()
)
_ALONG_FEATURES = frozenset("chunk split cat mean sum softmax glu".split())
Linear = Callable[[torch.Tensor, torch.Tensor, Any], torch.Tensor]
"""Multiplies rows by stacked weights, and adds a stacked bias if there is one."""


class StackedExpert:
    """Stands for one module inside every expert. It runs the first expert's code, with `linear` for its layers."""

    def __init__(self, module: nn.Module, path: str, layers: dict[str, Any], linear: Linear) -> None:
        self._module, self._path, self._layers, self._linear = module, path, layers, linear

    def __getattr__(self, name: str) -> Any:
        if name in self._module._modules:
            return StackedExpert(self._module._modules[name], f"{self._path}.{name}", self._layers, self._linear)  # type: ignore[arg-type]
        return getattr(self._module, name)

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        if self._path in self._layers:
            return self._linear(rows, *self._layers[self._path])
        if type(self._module) is nn.Sequential:
            for name in self._module._modules:
                rows = self.__getattr__(name)(rows)
            return rows
        return type(self._module).forward(self, rows) if self._module._modules else self._module(rows)


def linear_layers(expert: nn.Module) -> dict[str, nn.Linear]:
    """Return the layers by their paths, each name with a dot before it."""
    named = expert.named_modules(remove_duplicate=False)
    return {f".{path}".rstrip("."): module for path, module in named if type(module) is nn.Linear}


def are_alike(experts: nn.ModuleList) -> bool:
    """Return whether the experts differ only in the values of their linear layers, and have no hooks or wrappers."""
    parameters = [parameter for _, parameter in experts.named_parameters(remove_duplicate=False)]
    is_plain = all(type(p) is nn.Parameter and p.is_floating_point() and not p.is_meta for p in parameters)
    if not is_plain or not parameters or len(set(map(id, parameters))) < len(parameters):
        return False
    if any(parameter.is_cpu and parameter.is_shared() for parameter in parameters):
        return False
    first = list(experts[0].named_modules())
    for expert in experts:
        named = list(expert.named_modules())
        if [path for path, _ in named] != [path for path, _ in first]:
            return False
        if not all(_is_like(module, other) for (_, module), (_, other) in zip(named, first, strict=True)):
            return False
    return True


def _is_like(module: nn.Module, other: nn.Module) -> bool:
    own = vars(module)
    is_managed = any(hooks_of(module)) or "forward" in own or own.get("_is_fsdp_managed_module")
    if is_managed or type(module) is not type(other) or module._buffers or own.keys() != vars(other).keys():
        return False
    forms = [[p is None or (p.shape, p.dtype, p.device) for p in m._parameters.values()] for m in (module, other)]
    if forms[0] != forms[1] or (module._parameters and type(module) is not nn.Linear):
        return False
    settings = [(value, vars(other)[name]) for name, value in own.items() if name not in ("_parameters", "_modules")]
    return all(a is b or (not isinstance(a, torch.Tensor) and (a == b) is True) for a, b in settings)


class _RowWise(torch.overrides.TorchFunctionMode):
    """Raises at any operation that may mix rows, count them, or use a tensor from elsewhere."""

    def __init__(self, known: list[Any]) -> None:
        super().__init__()
        self.known = known

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__.strip("_"), kwargs or {}
        operands = [part for given in (*args, *kwargs.values()) for part in _parts(given)]
        if name == "get":
            is_allowed = func.__self__.__name__ in ("dtype", "device", "ndim")
        elif name == "getitem":
            key = args[1]
            is_allowed = isinstance(key, tuple) and key[0] in (..., slice(None)) and isinstance(key[-1], slice)
        elif name == "dropout":
            is_allowed = not (kwargs["p"] and kwargs["training"])
        else:
            axis, is_pointwise = kwargs.get("dim", args[-1]), bool({name, name.removeprefix("r")} & _POINTWISE)
            is_allowed = is_pointwise or (name in _ALONG_FEATURES and axis in (-1,))
        tensors = [operand for operand in operands if isinstance(operand, torch.Tensor)] if name != "get" else []
        if not is_allowed or not all(any(tensor is known for known in self.known) for tensor in tensors):
            raise NotImplementedError(name)
        result = func(*args, **kwargs)
        self.known += _parts(result)
        return result


def _parts(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [value]


def is_row_wise(expert: nn.Module) -> bool:
    """Return whether the expert treats each row alone, by running it on two rows of each width that a layer takes."""
    layers = {
        path: (layer.weight.detach(), None if layer.bias is None else layer.bias.detach())
        for path, layer in linear_layers(expert).items()
    }
    weights = [tensor for pair in layers.values() for tensor in pair]
    for rows in {weight.shape[1]: weight.new_zeros(2, weight.shape[1]) for weight, _ in layers.values()}.values():
        try:
            with _RowWise([rows, *weights]):
                result = StackedExpert(expert, "", layers, F.linear)(rows)
        except (RuntimeError, TypeError, AttributeError):
            continue
        return isinstance(result, torch.Tensor) and result.dim() == 2
    return False
