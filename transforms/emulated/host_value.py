"""Numbers, lists and arrays that Python reads out of tensors."""

from __future__ import annotations

import ast
import dataclasses

from rewriter.analysis import contracts
from rewriter.analysis.data_dependence import is_ranked_by_values
from rewriter.analysis.facts import CallSite
from rewriter.analysis.host_reads import is_of_tensor, reads_number
from rewriter.analysis.values import ARRAYS, DATA, Kind
from rewriter.engine.rule import Example, Outcomes, Refusal, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import DEFAULT_TRACERS
from rewriter.transforms.emulated.sites import candidates, escapes, excerpt, operated_on, wrap


@rule(
    Stage.VALUES,
    DEFAULT_TRACERS,
    attempt="emulated",
    fixes=[
        Example("scale = x.abs().max().item()\nreturn x / math.sqrt(scale + 1)"),
        Example("return x * max(x.mean(), 0.25)"),
        Example("flags = (x[0] > 0).tolist() + [True]\nreturn x * flags.index(True)"),
        Example("return torch.from_numpy(np.clip(x.detach().numpy(), -0.5, 0.5)) * x"),
    ],
    leaves=[Example("return x * max(int(x.shape[0]), 2) / math.sqrt(x.shape[-1])")],
    refuses=[Example("return x + os.path.exists(f'/shards/{int(x.argmax())}')", outside="import os")],
)
def host_value(subject: Subject) -> Outcomes:
    """A value that `.item()`, `.tolist()`, `.numpy()` or a built-in would read into Python stays in the graph.

    `rt.emulate(f)` is `f` itself in eager mode. While tracing, the result is a proxy that computes as the Python
    number, the list or the NumPy array would, with tensor operations. This covers `int`, `float`, `bool`, `round`,
    `max`, `min`, `any`, `all`, `sorted`, the `math` module and NumPy's common functions.

    A value that names a file, or otherwise leaves the process, cannot stay in a graph, and is refused.
    """
    for node in escapes(subject):
        reason = f"{excerpt(node.func)} needs a tensor's value outside the model, where no graph can follow it."
        yield Refusal(node, reason, "Do this before the forward pass, and pass in the result as a tensor.")
    sites = [subject.facts.calls[node] for node in candidates(subject, ast.Call)]
    reads_any = any(map(_reads_tensor, sites))
    for site in sites:
        node = site.node
        if _moves_to_host(site) and (reads_any or _is_passed_on(subject, node)):
            reason = "" if reads_any else f"{excerpt(node)} reads tensor values under jax."
            for edit in wrap(node, operated_on(subject, node), reason):
                yield dataclasses.replace(edit, blocks=None if reads_any else ("jax",))
        elif _reads_tensor(site):
            yield from wrap(node, operated_on(subject, node), f"{excerpt(node)} reads tensor values into Python.")
        elif _compares_values(subject, site) and _stops_early(subject, site):
            reason = f"Tensor values decide where {excerpt(node.func)} stops, and each step has an effect."
            yield Refusal(node, reason, "Write it as a loop.")
        elif _compares_values(subject, site):
            yield from wrap(node, node.func, f"{excerpt(node.func)} asks Python to compare tensor values.")


def _stops_early(subject: Subject, site: CallSite) -> bool:
    """Return whether `any` or `all` may leave out steps of a generator that write or draw."""
    if site.operation not in ("any", "all") or not isinstance(site.node.args[0], ast.GeneratorExp):
        return False
    effects = subject.effects(site.node.args)
    return effects.writes or bool(effects.draws)


def _reads_tensor(site: CallSite) -> bool:
    return reads_number(site) and (not site.name or any(v.may_be(ARRAYS | Kind.INPUT) for v in site.inputs))


def _moves_to_host(site: CallSite) -> bool:
    names_cpu = site.operation == "to" and any(value.names() == ["cpu"] for value in site.inputs[1:])
    return is_of_tensor(site) and (site.operation == "cpu" or names_cpu)


def _is_passed_on(subject: Subject, node: ast.Call) -> bool:
    """Return whether a function that is rewritten too gets the value, and may be the one that reads it."""
    parent = subject.parent(node)
    return (subject.parent(parent) if isinstance(parent, ast.keyword) else parent) in subject.facts.callees


def _compares_values(subject: Subject, site: CallSite) -> bool:
    package, _, name = site.name.rpartition(".")
    if package != "builtins" or name not in contracts.NUMBER_BUILTINS or name in ("set", "pow", "divmod"):
        return False
    return any(value.holds(DATA | Kind.INPUT) for value in site.args) or is_ranked_by_values(site, subject.facts)
