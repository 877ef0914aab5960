"""`make operators`: derive from torch what each operation aliases, writes, draws and reads.

Commands that only read text import no torch, so the answers are kept in `rewriter/analysis/operators.json`.
Schemas and tags cover the operators that have kernels of their own. Composite operators and Python functions are run
on the samples of torch's `op_db`. A layer does what the operators that its `forward` names do.
"""

from __future__ import annotations

import collections
import contextlib
import inspect
import itertools
import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.utils._pytree import tree_leaves, tree_map_only

TABLE = Path(__file__).parents[1] / "rewriter/analysis/operators.json"
SAMPLES = 40
Found = dict[str, set[str]]


def _overloads() -> Iterator[tuple[str, Any]]:
    """Yield each overload of the ATen operators that have a public name."""
    public = {*dir(torch), *dir(torch.Tensor), *dir(torch.nn.functional)}
    for full in sorted(torch._C._dispatch_get_all_op_names()):
        namespace, _, rest = full.partition("::")
        name, _, overload = rest.partition(".")
        if namespace == "aten" and name in public and not name.startswith("_"):
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            if not any(argument.is_out for argument in operator._schema.arguments):
                yield name, operator


def from_schemas() -> Found:
    found: Found = collections.defaultdict(set)
    integers, others = collections.defaultdict(set), collections.defaultdict(set)
    for name, operator in _overloads():
        schema = operator._schema
        if torch.Tag.nondeterministic_seeded in operator.tags:
            found["drawing"].add(name.rstrip("_"))
        if name.endswith("_"):
            continue
        found["named"].add(name)
        # The schema of a composite operator does not bind what the operators inside it do.
        if not operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            found["known"].add(name)
        if (
            any(result.alias_info for result in schema.returns)
            or torch.Tag.maybe_aliasing_or_mutating in operator.tags
        ):
            found["aliasing"].add(name)
        for position, argument in enumerate(schema.arguments):
            is_integer = str(argument.real_type).removeprefix("Optional[").rstrip("]") in ("int", "SymInt")
            places = [argument.name] if argument.kwarg_only else [argument.name, str(position)]
            (integers if is_integer else others)[name].update(places)
    found["integer_arguments"] = {f"{name}:{place}" for name in integers for place in integers[name] - others[name]}
    containers = (list, dict, set, str, int, float, torch.nn.Module)
    methods = {name for name in dir(torch.Tensor) if callable(getattr(torch.Tensor, name))} & found.pop("named")
    found["methods"] = methods.difference(*map(dir, containers))
    return found


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided]


def _memory(tree: Any) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in _tensors(tree) if tensor.numel()}


def _changed(tensor: torch.Tensor, saved: torch.Tensor) -> bool:
    return tensor.shape != saved.shape or not torch.isclose(tensor, saved, rtol=0, atol=0, equal_nan=True).all()


def _observe(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> set[str]:
    """Run one sample. Return the tables that it belongs in."""
    given = _tensors((args, kwargs))
    saved = [tensor.clone() for tensor in given]
    state = torch.get_rng_state()
    result = function(*args, **kwargs)
    seen = {
        "aliasing": bool(_memory(result) & _memory(given)),
        "drawing": not torch.equal(state, torch.get_rng_state()),
        "writing": any(map(_changed, given, saved)),
    }
    return {table for table, belongs in seen.items() if belongs}


def _needs_values(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    with FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True) as mode:
        args, kwargs = tree_map_only(torch.Tensor, mode.from_tensor, (args, kwargs))
        try:
            function(*args, **kwargs)
        except Exception as error:
            return isinstance(error, (DataDependentOutputException, GuardOnDataDependentSymNode))
    return False


def from_operator_samples(entries: list[Any]) -> Found:
    found: Found = collections.defaultdict(set)
    for entry in entries:
        dtype = next((d for d in (torch.float32, torch.int64, torch.complex64) if d in entry.dtypes), None)
        names = [name.rpartition(".")[2] for name in (entry.name, *(alias.name for alias in entry.aliases))]
        if dtype is None or names[0].startswith("_") or names[0].endswith("_"):
            continue
        if entry.name == names[0] and not hasattr(torch, names[0]) and hasattr(torch.Tensor, f"{names[0]}_"):
            continue  # It exists only in place, as its name shows.
        # The entry's own `op` may seed the generator and put it back.
        function = entry.op
        with contextlib.suppress(AttributeError):
            function = _resolved(entry.name) if "wrapper_set_seed" in entry.op.__code__.co_names else function
        needs = []
        torch.manual_seed(0)
        for sample in itertools.islice(entry.sample_inputs("cpu", dtype), SAMPLES):
            args = (sample.input, *sample.args)
            with contextlib.suppress(Exception):  # Some samples suit only the entry's own wrapper.
                for seen in _observe(function, args, sample.kwargs) if not sample.kwargs.get("inplace") else ():
                    found[seen].update(names)
                if len(needs) < 4 and all(tensor.numel() for tensor in _tensors(args)):
                    needs.append(_needs_values(function, args, sample.kwargs))
        found["known"].update(names)
        found["reading"].update(names if needs and all(needs) else ())
    return found


class _Call(torch.nn.Module):
    def __init__(self, function: Any) -> None:
        super().__init__()
        self.function = function

    def forward(self, tensor: torch.Tensor) -> Any:
        return self.function(tensor)


def _lacks_onnx(entry: Any, sample: Any) -> bool:
    call = _Call(lambda tensor: entry.op(tensor, *sample.args, **sample.kwargs))
    try:
        torch.onnx.export(call.eval(), (sample.input,), dynamo=True, optimize=False, verbose=False)
    except Exception as error:
        return "No ONNX function found" in str(error)
    return False


def without_onnx(entries: list[Any]) -> Found:
    """Find the functions that the ONNX exporter converts in none of their variants, on two samples of each."""
    lacking = collections.defaultdict(list)
    for entry in entries:
        dtype = next((d for d in (torch.float32, torch.int64) if d in entry.dtypes), None)
        samples = itertools.islice(entry.sample_inputs("cpu", dtype), SAMPLES) if dtype else ()
        usable = [s for s in samples if isinstance(s.input, torch.Tensor) and s.input.dim() and s.input.numel() > 1]
        lacks = bool(usable) and all(_lacks_onnx(entry, sample) for sample in (usable[0], usable[-1]))
        for name in (entry.name, *(alias.name for alias in entry.aliases)):
            lacking[name.rpartition(".")[2]].append(lacks)
    return {"without_onnx": {name for name, answers in lacking.items() if all(answers) and name[0] != "_"}}


def _resolved(name: str) -> Any:
    found: Any = torch
    for part in name.split("."):
        found = getattr(found, part)
    return found


def _names_used(layer: type) -> set[str]:
    """Return the names in the code of `forward`, and in that of the layer's own methods which it calls."""
    names, pending = {"forward"}, ["forward"]
    while pending:
        fresh = set(inspect.unwrap(getattr(layer, pending.pop())).__code__.co_names) - names
        names |= fresh
        pending += [n for n in fresh - set(dir(torch.nn.Module)) if inspect.isfunction(getattr(layer, n, None))]
    return names


def from_layers(operators: Found) -> Found:
    found: Found = collections.defaultdict(set)
    for name, layer in vars(torch.nn).items():
        if inspect.isclass(layer) and issubclass(layer, torch.nn.Module) and layer.forward != torch.nn.Module.forward:
            used = _names_used(layer) - {"dim", "size"}
            found["known_layers"].add(name)
            if used & operators["known"] <= operators["aliasing"] and "weight" not in used and "Loss" not in name:
                found["aliasing_layers"].add(name)
            if used & operators["drawing"] or "dropout" in inspect.signature(layer).parameters:
                found["drawing_layers"].add(name)
            if used & operators["writing"]:
                found["writing_layers"].add(name)
    return found


def merged(*parts: Found) -> Found:
    return {key: set().union(*(part.get(key, ()) for part in parts)) for part in parts for key in part}


def main() -> None:
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    operators = merged(from_schemas(), from_operator_samples(op_db), without_onnx(op_db))
    table = {key: " ".join(sorted(names)) for key, names in merged(operators, from_layers(operators)).items()}
    TABLE.write_text(json.dumps(table, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    main()
