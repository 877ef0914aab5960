from __future__ import annotations

import ast

from rewriter.analysis import contracts, operators
from rewriter.analysis.data_dependence import is_torch_layer, torch_layers
from rewriter.analysis.facts import CallSite
from rewriter.analysis.host_reads import is_of_tensor
from rewriter.analysis.operators import argument
from rewriter.analysis.syntax import is_name, name_of
from rewriter.analysis.values import ARRAYS, UNSURE, Kind, Mark, Value
from rewriter.engine.rule import Example, Outcomes, Refusal, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import DEFAULT_TRACERS, EXPORTERS
from rewriter.transforms.branches.arms import value_of
from rewriter.transforms.workarounds.conversions import is_under_dtype_test


@rule(
    Stage.REPORT,
    DEFAULT_TRACERS,
    refuses=[
        Example("memory = self.memory\nreturn memory(x)[0]", "self.memory = nn.LSTM(4, 4)"),
        Example("y = x.detach().clone()\ny.requires_grad = True\nreturn y * 2"),
        Example("self.dense = nn.Linear(x.shape[1], 4)\nreturn self.dense(x)"),
        Example("return x * len(str(int(x.sum())))"),
        Example("return x.view(torch.cat([torch.tensor([-1]), x[0, :1].sign().abs().long()]).tolist())"),
        Example("return torch.erfinv(x.tanh())", target="onnx"),
        Example("return x.to_sparse().to_dense()"),
        Example("return self.loss(x, x, x.abs())", "self.loss = nn.GaussianNLLLoss()"),
        Example("return F.one_hot(x.argmax(1)).float()"),
        Example("return torch.linspace(0, 1, (x > 0).sum()).sum()"),
        Example("return self.dense.float()(x)", "self.dense = nn.Linear(4, 4)"),
        Example("return F.interpolate(x[None], size=((x[0] > -9).sum(),))"),
        Example("return x.fmin(-x)", target="onnx"),
    ],
    leaves=[
        Example("return F.interpolate(self.dense(x.to(torch.float32))[None], size=2)", "self.dense = nn.Linear(4, 4)")
    ],
)
def unsupported(subject: Subject) -> Outcomes:
    """Reports uses of torch that a tracer rejects, and that no rule replaces."""
    for node in subject.find(ast.Attribute):
        if node.attr == "requires_grad" and isinstance(node.ctx, ast.Store):
            if subject.value(node.value).may_be(ARRAYS | UNSURE):
                advice = "Set it before the forward pass."
                yield Refusal(node, "torch.compile cannot set `requires_grad`.", advice, ("compile",))
        elif isinstance(node.ctx, ast.Store) and _gets_new_module(subject, node):
            advice = "Build it before, or run the model once in eager mode on input like that which you trace."
            yield Refusal(node, "The forward pass builds a module, and keeps it.", advice, ("compile",))
    for use in subject.find(ast.Compare, ast.Call):
        is_read = isinstance(use, ast.Compare) or subject.facts.external(use.func) == "builtins.len"
        written = [part for part in ast.iter_child_nodes(use) if isinstance(part, (ast.JoinedStr, ast.Call))]
        if is_read and any(Mark.TEXT in subject.value(part).marks for part in written):
            yield Refusal(use, "This string holds a tensor's value, which a tracer does not know.", "Use the number.")
    for call in subject.find(ast.Call):
        if call in subject.facts.calls and (refusal := _refused_call(subject, subject.facts.calls[call])):
            yield refusal


def _refused_call(subject: Subject, site: CallSite) -> Refusal | None:
    node, operation = site.node, site.operation
    layers = torch_layers(subject.value(node.func))
    if layers & contracts.RECURRENT_LAYERS and subject.helper(node.func) != "recurrent":
        advice = "Set `torch._dynamo.config.allow_rnn = True`, or loop over a cell."
        return Refusal(node, "torch.compile does not trace torch's recurrent layers.", advice, ("compile",))
    if operation in contracts.CONVERSIONS and site.receiver and torch_layers(site.receiver):
        if (dtype := argument(site, 0, "dtype")) and is_under_dtype_test(subject, node, dtype):
            return None
        advice = "Convert the input, or call the functional form with converted weights."
        return Refusal(node, "The forward pass converts a layer's weights in place.", advice, EXPORTERS)
    if is_of_tensor(site) and operators.needs_values(site):
        advice = "Pass sizes as Python numbers, or compute the result without this function."
        return Refusal(node, f"`{operation}` reads tensor values in Python.", advice, DEFAULT_TRACERS)
    if reading := layers & contracts.READING_LAYERS:
        advice = "Compute this loss outside the traced model."
        return Refusal(node, f"`{min(reading)}` reads tensor values in Python.", advice, DEFAULT_TRACERS)
    if site.name == "torch.is_inference_mode_enabled":
        advice = "Test `torch.is_grad_enabled()` or `self.training`."
        return Refusal(node, "torch.compile cannot ask for inference mode.", advice, ("compile",), is_final=True)
    if site.name.startswith("torch.sparse.") or operation in contracts.SPARSE:
        return Refusal(node, "No tracer takes sparse tensors.", "Use a dense tensor, or `index_add`.", DEFAULT_TRACERS)
    if _has_shape_from_tensor(subject, site):
        reason = "The whole shape is read from a tensor, so that no size is known."
        return Refusal(node, reason, "Build the shape from Python numbers.", DEFAULT_TRACERS)
    if site.name in contracts.RESAMPLERS and _size_of(site).holds(ARRAYS):
        advice = "Pass the size as Python numbers, or sample with `grid_sample`."
        return Refusal(node, f"Tensor values decide the size that `{operation}` gives.", advice, DEFAULT_TRACERS)
    wrapped = node.func.value if isinstance(node.func, ast.Attribute) else node.func
    # Where a helper wraps the function or its tensor, that computes the result in another way.
    if _is_for_onnx(subject, node) and operators.lacks_onnx(site) and not subject.helper(wrapped):
        advice = "Compute it from other operations, or give the exporter a `custom_translation_table`."
        return Refusal(node, f"The ONNX exporter cannot convert `{operation}`.", advice, ("onnx",), is_final=True)
    return None


def _is_for_onnx(subject: Subject, node: ast.AST) -> bool:
    """Return whether ONNX's missing operations are reported: for a file if that is its target, for a model always."""
    is_asked = subject.options.target == "onnx" or subject.program.resolver.is_live
    return is_asked and "onnx" in subject.options.tracers - subject.facts.excluded[node]


def _gets_new_module(subject: Subject, target: ast.Attribute) -> bool:
    value = value_of(subject.parent(target))
    sources = [a.value for a in subject.find(ast.Assign) if is_name(a.targets[0], name_of(value))]
    return any(
        isinstance(source, ast.Call)
        and ast.unparse(source.func).rpartition(".")[2][:1].isupper()
        and any(getattr(made, "is_module", False) or is_torch_layer(made) for made in subject.value(source).references)
        for source in (value, *sources)
    )


def _has_shape_from_tensor(subject: Subject, site: CallSite) -> bool:
    count = 2 if site.name else 1
    if site.operation not in ("view", "reshape") or not is_of_tensor(site) or len(site.node.args) != count:
        return False
    shape = subject.value(site.node.args[-1])
    return Mark.LIST in shape.marks and shape.only(Kind.HOST)


def _size_of(site: CallSite) -> Value:
    return site.args[1] if len(site.args) > 1 else site.keywords.get("size", Value())
