"""Keeps the weights of like experts in one tensor for each layer. Each parameter shares that tensor's memory."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from rewriter.runtime.core.internals import hooks_of

STACKS = "_stacks"
_EVERY_STACKS: weakref.WeakSet[Stacks] = weakref.WeakSet()
_POINTWISE = frozenset(
    "add sub mul div truediv neg pow square sqrt rsqrt exp abs erf tanh sigmoid relu relu6 leaky_relu elu gelu silu "
    "mish softplus hardswish clamp clip to float type type_as clone contiguous linear dim".split()
)
_ALONG_FEATURES = frozenset("chunk split cat mean sum softmax glu".split())
Linear = Callable[[torch.Tensor, torch.Tensor, Any], torch.Tensor]
"""Multiplies rows by stacked weights, and adds a stacked bias if there is one."""


class Stacks:
    """`layers` has the stacked weight and bias of each linear layer, by its path in an expert.

    It is empty until torch.compile asks for it, for experts that are not alike, and once a parameter has moved.
    """

    def __init__(self, experts: nn.ModuleList) -> None:
        self.experts = weakref.ref(experts)
        self.layers: dict[str, tuple[torch.Tensor, Any]] = {}
        self.modules: tuple[tuple[nn.Module, ...], ...] = ()
        self.checked_in: Callable[[], Any] = lambda: None
        _EVERY_STACKS.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Stacks, (self.experts(),)  # A copy of the experts has parameters of its own.


def allow_stacking(experts: nn.ModuleList) -> None:
    """Let torch.compile stack the weights of these experts. Nothing changes until it does."""
    vars(experts).setdefault(STACKS, Stacks(experts))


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


def stack_all(trace: Any) -> None:
    """Bring all stacks up to date, once for each `trace`. Code that is compiled for one layer then fits the others."""
    for stacks in list(_EVERY_STACKS):
        if (experts := stacks.experts()) is None or stacks.checked_in() is trace:
            continue
        stacks.checked_in = weakref.ref(trace)
        is_fit = type(experts) is nn.ModuleList and len(experts) > 1 and not experts.training
        if not (is_fit and _are_alike(experts) and _is_row_wise(experts[0])):
            stacks.layers = {}
        elif not _is_current(stacks, experts):
            with torch.inference_mode(False), torch.no_grad():
                stacks.layers = {
                    path: (_stacked(stacks, experts, f"{path}.weight"), _stacked(stacks, experts, f"{path}.bias"))
                    for path in _linear_layers(experts[0])
                }
        stacks.modules = tuple(tuple(expert.modules()) for expert in experts) if stacks.layers else ()


def _linear_layers(expert: nn.Module) -> dict[str, nn.Linear]:
    named = expert.named_modules(remove_duplicate=False)
    return {f".{path}".rstrip("."): module for path, module in named if type(module) is nn.Linear}


def _parameters(experts: nn.ModuleList, path: str) -> list[Any]:
    owner, _, name = path[1:].rpartition(".")
    return [getattr(expert.get_submodule(owner), name) for expert in experts]


def _is_current(stacks: Stacks, experts: nn.ModuleList) -> bool:
    if stacks.layers.keys() != _linear_layers(experts[0]).keys():
        return False
    pairs = [
        pair
        for path, own in stacks.layers.items()
        for pair in zip((f"{path}.weight", f"{path}.bias"), own, strict=True)
    ]
    return all(
        [row.data_ptr() for row in stack] == [parameter.data_ptr() for parameter in _parameters(experts, path)]
        for path, stack in pairs
        if stack is not None
    )


def _stacked(stacks: Stacks, experts: nn.ModuleList, path: str) -> nn.Parameter | None:
    """Each parameter gets a storage of its own over its part of the stack, so that saving sees nothing shared."""
    parameters = _parameters(experts, path)
    if parameters[0] is None:
        return None
    stack = torch.stack(parameters)
    for index, parameter in enumerate(parameters):
        part = stack.untyped_storage()[index * parameter.nbytes : (index + 1) * parameter.nbytes]
        parameter.data = stack.new_empty(0).set_(part, 0, parameter.shape)
        weakref.finalize(part, _release, weakref.ref(stacks), stack.data_ptr())
    return nn.Parameter(stack, requires_grad=False)  # CUDA graphs take a parameter's address for fixed.


def _release(reference: weakref.ref[Stacks], address: int) -> None:
    """A parameter was converted or replaced. Compiled code guards on `layers`, and so compiles again."""
    if (stacks := reference()) is not None:
        if any(stack is not None and stack.data_ptr() == address for own in stacks.layers.values() for stack in own):
            stacks.layers = {}


def _are_alike(experts: nn.ModuleList) -> bool:
    """Whether the experts differ in the values of their linear layers alone, and nothing else has a hand in them."""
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
            is_allowed = (
                isinstance(args[1], tuple) and args[1][0] in (..., slice(None)) and isinstance(args[1][-1], slice)
            )
        elif name == "dropout":
            is_allowed = not (kwargs["p"] and kwargs["training"])
        else:
            axis = kwargs.get("dim", args[-1])
            is_allowed = {name, name.removeprefix("r")} & _POINTWISE or (name in _ALONG_FEATURES and axis in (-1,))
        tensors = [operand for operand in operands if isinstance(operand, torch.Tensor)] if name != "get" else []
        if not is_allowed or not all(any(tensor is known for known in self.known) for tensor in tensors):
            raise NotImplementedError(name)
        result = func(*args, **kwargs)
        self.known += _parts(result)
        return result


def _parts(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [value]


def _is_row_wise(expert: nn.Module) -> bool:
    """Try the expert on two rows, of each width that one of its layers takes."""
    layers = {
        path: (layer.weight.detach(), None if layer.bias is None else layer.bias.detach())
        for path, layer in _linear_layers(expert).items()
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
