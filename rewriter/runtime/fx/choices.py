"""A branch on sizes, with both arms in the graph. Each arm becomes a small graph, of which a call runs one."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rewriter.runtime.core.internals import is_fake_tensor, pytrees
from rewriter.runtime.core.untraceable import Untraceable
from rewriter.runtime.fx.questions import fx_bool
from rewriter.runtime.fx.recording import fx_is_proxy, fx_recorded
from rewriter.runtime.fx.specimens import fx_specimen


def fx_choice(
    test: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], operands: Sequence[Any] = ()
) -> Any:
    """Run one of two arms, which change no Python object. torch.fx records both if it can, or else asserts `test`."""
    if fx_is_proxy(test) and test.node.op != "placeholder":
        if results := fx_both_arms(test, if_true, if_false, operands):
            return results[0]
    return if_true(*operands) if fx_bool(test) else if_false(*operands)


def fx_both_arms(
    test: Any,
    if_true: Callable[..., Any],
    if_false: Callable[..., Any],
    operands: Sequence[Any],
    mutates: Sequence[int] = (),
) -> list[Any]:
    """Record both arms, and return the result in a list. If that fails, leave the graph as it was and return `[]`."""
    tracer = test.tracer
    if not all(isinstance(operands[index], (torch.Tensor, torch.fx.Proxy)) for index in mutates):
        return []
    # A write to a real tensor would happen now, and not when the graph runs.
    operands = [tracer.proxy(tracer.create_arg(item)) if i in mutates else item for i, item in enumerate(operands)]
    start, scopes = _fx_last(tracer.graph), tracer.module_stack.copy()
    try:
        return [_fx_both(test, (if_true, if_false), operands)]
    except Exception:  # The arm that the example does not take may not even be valid for this model.
        tracer.module_stack = scopes
        _fx_erase(_fx_own_nodes(start))
        return []


@torch.fx.node.has_side_effect
def fx_run_arm(test: Any, if_true: Any, if_false: Any, *inputs: Any) -> Any:
    if (node := fx_recorded(fx_run_arm, test, if_true, if_false, *inputs)) is not None:
        return node
    if is_fake_tensor(test):
        test = True  # Only the form of the result is asked for.
    return (if_true if test else if_false).forward(*inputs)


def _fx_both(test: Any, arms: Sequence[Callable[..., Any]], operands: Sequence[Any]) -> Any:
    """Trace each arm into a graph of its own, and replace their nodes with one call of `fx_run_arm`."""
    tracer, pytree = test.tracer, pytrees()
    bodies, leaves, layouts = [], [], []
    for arm in arms:
        start = _fx_last(tracer.graph)
        results, layout = pytree.tree_flatten(arm(*operands))
        for result in filter(fx_is_proxy, results):
            tracer.create_arg(result)  # An attribute becomes a node only when it is used.
        bodies.append(_fx_own_nodes(start))
        leaves.append(results)
        layouts.append(layout)
    if layouts[0] != layouts[1] or any(node.op == "call_module" for body in bodies for node in body):
        raise Untraceable("the arms differ in structure, or would hide a layer")
    differing = [index for index, pair in enumerate(zip(*leaves, strict=True)) if _fx_differ(*pair)]
    outputs = [tracer.create_arg(tuple([results[index] for index in differing])) for results in leaves]
    inside = {node for body in bodies for node in body}
    used: list[Any] = []
    torch.fx.node.map_arg((outputs, [(node.args, node.kwargs) for body in bodies for node in body]), used.append)
    inputs = [node for node in dict.fromkeys(used) if node not in inside]
    graphs = [_fx_arm_graph(inputs, body, output) for body, output in zip(bodies, outputs, strict=True)]
    _fx_erase([*bodies[0], *bodies[1]])
    arguments = (test, *[_fx_attached(tracer, graph) for graph in graphs], *map(tracer.proxy, inputs))
    chosen = tracer.create_proxy("call_function", fx_run_arm, arguments, {})
    if hasattr(type(chosen), "install_metadata"):  # The tracer of transformers 4 keeps an example in each proxy.
        with contextlib.suppress(Untraceable):
            chosen.install_metadata(pytree.tree_map_only(torch.Tensor, _fx_on_meta, fx_specimen(chosen)))
    for position, index in enumerate(differing):
        leaves[0][index] = chosen[position]
    return pytree.tree_unflatten(leaves[0], layouts[0])


def _fx_on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _fx_differ(first: Any, second: Any) -> bool:
    is_traced = [isinstance(side, (torch.fx.Proxy, torch.Tensor)) for side in (first, second)]
    if first is second or (not any(is_traced) and type(first) is type(second) and first == second):
        return False
    can_be_nodes = all(is_traced[i] or type(side) in (int, float) for i, side in enumerate((first, second)))
    if not can_be_nodes or not any(is_traced):
        raise Untraceable("the arms give Python values that later code will ask about")
    return True


def _fx_last(graph: Any) -> Any:
    return next(iter(reversed(graph.nodes)))


def _fx_own_nodes(start: Any) -> list[Any]:
    """Return the nodes after `start`, except look-ups of outer values, which the tracer caches and may use again."""
    own: dict[Any, None] = {}
    node = start.next
    while node.op != "root":
        if node.op != "get_attr" and (node.target is not getattr or node.args[0] in own):
            own[node] = None
        node = node.next
    return list(own)


def _fx_erase(nodes: list[Any]) -> None:
    for node in nodes[::-1]:
        node.graph.erase_node(node)


def _fx_arm_graph(inputs: list[Any], body: list[Any], output: Any) -> Any:
    graph = torch.fx.Graph()
    copies = {node: graph.placeholder(f"operand_{index}") for index, node in enumerate(inputs)}
    for node in body:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(torch.fx.node.map_arg(output, copies.__getitem__))
    return torch.fx.GraphModule(torch.nn.Module(), graph, "Arm")


def _fx_attached(tracer: Any, arm: Any) -> Any:
    """Keep an arm on the root like a tensor constant, and return its proxy. It is not among the `modules()`."""
    name = next(name for n in itertools.count() if (name := f"_branch_arm{n}") not in dir(tracer.root))
    vars(tracer.root)[name] = arm
    return tracer.create_proxy("get_attr", name, (), {})
