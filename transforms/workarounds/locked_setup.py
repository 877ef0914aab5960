from __future__ import annotations

import ast

from rewriter.analysis.liveness import in_scope
from rewriter.analysis.signatures import parameters_of
from rewriter.analysis.values import DATA, Kind
from rewriter.engine.code import InsertBefore, call, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject

_LOCKS = ("threading.Lock", "threading.RLock")
_SETUP = """
import threading

lock = threading.Lock()


def prepare(module):
    if getattr(module, "is_ready", False):
        return
    with lock:
        module.dense.register_forward_hook(lambda layer, args, output: output * 2)
        module.is_ready = True
"""
_DENSE = "self.dense = nn.Linear(4, 4)"
_EARLY = "if torch.compiler.is_dynamo_compiling():\n    return {run}"


@rule(
    Stage.GUARD,
    ("compile",),
    fixes=[Example("prepare(self)\nreturn self.dense(x)", _DENSE, _SETUP, target="compile")],
    leaves=[Example("prepare(self)\nreturn x", _DENSE, _SETUP.replace("        return\n", "        pass\n"))],
)
def locked_setup(subject: Subject) -> Outcomes:
    """A function that sets a module up once, under a lock, runs while `torch.compile` traces, outside the graph.

    Dynamo cannot enter a lock. transformers 5 installs the hooks behind `output_hidden_states` in this way. A patch
    leaves this out unless it is asked for all edits.
    """
    function, source = subject.node, subject.unit.source
    names = [parameter.arg for parameter in parameters_of(function.args)]
    if source.qualname != function.name or len(names) != 1 or function.decorator_list or subject.options.is_minimal:
        return
    match function.body if ast.get_docstring(function) is None else function.body[1:]:
        case [ast.If(test, [ast.Return(None)], []) as first, ast.With([ast.withitem(ast.Name(lock))]) as locked]:
            made = source.module.definitions.get(lock)
        case _:
            return
    if not isinstance(made, ast.Call) or source.module.dotted(made) not in _LOCKS or first not in subject.facts.before:
        return
    argument = subject.facts.before[first][names[0]]
    gives_value = any(isinstance(node, ast.Return) and node.value for node in in_scope(locked.body))
    if not (gives_value or argument.holds(DATA | Kind.INPUT) or subject.decides(test)):
        early = statements(_EARLY, run=call("{rt}.run_while_tracing", function.name, *names))
        yield Edit(locked, "torch.compile cannot enter this lock.", [InsertBefore(first, early)], blocks=())
