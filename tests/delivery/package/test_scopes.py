import ast

import pytest

from rewriter.delivery.package.scopes import global_names


@pytest.mark.parametrize(
    "source, expected",
    [
        ("@a\ndef f(x: b = x) -> c: return x", "a b c x"),
        ("def f():\n    y = 1\n    return lambda z: y + z + w", "w"),
        ("def f(): return [x for x in x if x], (y for _ in a for y in _)", "a x"),
        ("def f():\n    global g\n    g = 1\n    import os.path as p, sys\n    return p, sys, os", "g os"),
        ("def f():\n    try: pass\n    except E as e: return e", "E"),
        ("def f(): return [(n := i) for i in a], n", "a"),
    ],
)
def test_global_names(source, expected):
    assert sorted(name.id for name in global_names(ast.parse(source).body[0])) == expected.split()
