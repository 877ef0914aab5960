from __future__ import annotations

import ast

from rewriter.analysis.optionals import decided_causality, escaping_optionals, use_of
from rewriter.analysis.values import Kind
from rewriter.engine.code import Moved, Replace, call, expression
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject


@rule(
    Stage.OPTIONAL,
    fixes=[
        Example("bias = None\nif x.min() < 0:\n    bias = x.abs()\nif bias is not None:\n    x = x + bias\nreturn x"),
        Example("bias = x[0] if x.sum() > 0 else None\nreturn F.linear(x, torch.eye(4), bias)"),
        Example(
            """
            heads = x[None, None]
            mask = x @ x.T if x.sum() > 0 else None
            causal = mask is None and len(x) > 1
            return F.scaled_dot_product_attention(heads, heads, heads, attn_mask=mask, is_causal=causal)
            """
        ),
    ],
    leaves=[Example("bias = x if self.training else None\nreturn x if bias is None else x + bias")],
)
def optional_tensor(subject: Subject) -> Outcomes:
    """A variable that tensor values make either `None` or a tensor becomes traceable, with its tests and uses.

    While tracing, such a variable holds the tensor and a flag. `is None` reads the flag, also in callers and callees.
    """
    if subject.is_plain:
        return  # The branch that decides is the blocker. If a plain form replaces it, `is None` is plain Python.
    escaping = escaping_optionals(subject.program)
    for node in subject.find(ast.Name, ast.Call, ast.NamedExpr):
        value, parent = subject.value(node), subject.parent(node)
        if not value.optional - escaping.keys():
            continue
        use = use_of(subject.program, subject.unit, subject.facts, subject.draft.parents, node)
        whole = subject.parent(parent) if isinstance(parent, ast.keyword) else parent
        if use == "tested" and value.may_be(Kind.NONE):
            helper = "{rt}.is_none" if isinstance(parent.ops[0], ast.Is) else "{rt}.is_some"
            changes = [Replace(parent, call(helper, node))]
        elif use == "present" and not isinstance(parent, ast.AugAssign):
            changes = [Replace(node, call("{rt}.unwrapped", node))]
        elif use == "attention mask":
            causality = decided_causality(subject.facts, whole)
            changes = [Replace(node, call("{rt}.attention_mask", node, **causality))]
            if flag := causality.get("causal"):
                changes.append(Replace(flag, expression("{rt}.truth({flag}) is True", flag=flag)))
        elif use == "library argument":
            both = expression(
                "{bare} if {name} is None else {whole}", bare=Moved(whole, {node: "None"}), name=node, whole=whole
            )
            changes = [Replace(whole, both)]
        else:
            continue
        yield Edit(node, "Tensor values decide whether this is None.", changes)
