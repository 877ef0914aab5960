"""Recognises the test of dtypes under which a layer is converted only where it has to be."""

from __future__ import annotations

import ast

from rewriter.analysis.syntax import attribute_of
from rewriter.engine.subject import Subject


def is_under_dtype_test(subject: Subject, node: ast.Call, dtype: ast.expr) -> bool:
    """Return whether a test around the call compares a tensor's dtype with `dtype`, as the edit's own test does."""
    tests = [outer.test for outer in subject.ancestors(node) if isinstance(outer, (ast.If, ast.IfExp))]
    for part in (part for test in tests for part in ast.walk(test)):
        match part:
            case ast.Compare(left, [ast.NotEq()], [right]):
                pairs = (left, right), (right, left)
                if any(attribute_of(own) == "dtype" and ast.dump(other) == ast.dump(dtype) for own, other in pairs):
                    return True
    return False
