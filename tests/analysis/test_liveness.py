import ast

import pytest

from rewriter.analysis.liveness import Liveness, assigned_names, read_names


def test_a_comprehension_keeps_its_target_and_hands_out_a_walrus():
    body = ast.parse("total = [(last := item) for item in items]").body
    assert assigned_names(body) == ["total", "last"]
    assert read_names(body) == ["items"]


@pytest.mark.parametrize("depth", [1, 30])
def test_what_the_next_iteration_reads_is_live_at_the_end_of_a_loop(depth):
    heads = "".join(f"{' ' * level}for _ in steps:\n" for level in range(depth))
    body = ast.parse(f"{heads}{' ' * depth}y = x; x = y\nprint(z)").body
    last = [node for node in ast.walk(body[0]) if isinstance(node, ast.Assign)][-1]
    liveness = Liveness(body)
    assert {"x", "z"} <= liveness.after[last] and "y" not in liveness.after[last]
    assert liveness.at_start == {"steps", "x", "z", "print"}
