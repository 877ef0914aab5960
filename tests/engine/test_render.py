"""Templates become source with the parentheses that they need, and with the comments of the code that they move."""

import ast

import pytest

from rewriter.engine.code import Decorate, InsertBefore, Moved, Replace, call, expression, literal, statements
from rewriter.engine.draft import Draft
from rewriter.engine.render import Renderer

COMMENTED = """\
def f(x):
    # Why.
    if x:  # The test.
        # Inside.
        y = {  'odd':1 }  # Trailing.
    return y"""


def draft_of(text):
    return Draft(ast.parse(text).body[0], text.split("\n"))


def edited(draft, change):
    return draft.spliced([Renderer(draft, "rt").splice(change)])


def text_after(draft, change):
    return "\n".join(edited(draft, change).own_lines)


@pytest.mark.parametrize(
    ("template", "part", "wanted"),
    [
        ("{part} * 2", "a + b", "(a + b) * 2"),
        ("{part} + 2", "a * b", "a * b + 2"),
        ("{part} - 2", "a - b", "a - b - 2"),
        ("2 - {part}", "a - b", "2 - (a - b)"),
        ("{part} ** 2", "-a", "(-a) ** 2"),
        ("{part} ** 2", "a ** b", "(a ** b) ** 2"),
        ("{part} & m", "a > b", "(a > b) & m"),
        ("{part} == m", "a < b", "(a < b) == m"),
        ("not {part}", "a or b", "not (a or b)"),
        ("{part}.sum()", "a if c else b", "(a if c else b).sum()"),
        ("{part}.real", "1", "(1).real"),
        ("{rt}.f({part})", "a + b", "rt.f(a + b)"),
        ("f({part})", "a, b", "f((a, b))"),
    ],
)
def test_a_part_gets_parentheses_only_where_it_needs_them(template, part, wanted):
    draft = draft_of(f"def f():\n    return {part}")
    node = draft.node.body[0].value
    assert text_after(draft, Replace(node, expression(template, part=node))) == f"def f():\n    return {wanted}"


def test_new_code_gets_the_parentheses_that_its_place_needs():
    draft = draft_of("def f():\n    return 'é' * a")
    change = Replace(draft.node.body[0].value.right, expression("b + c"))
    assert text_after(draft, change) == "def f():\n    return 'é' * (b + c)"


@pytest.mark.parametrize(
    ("code", "wanted"),
    [
        (call("{rt}.f", "a", "b", given="c", left_out=None), "rt.f(a, b, given=c)"),
        (expression("f({names})", names=["a", "b"]), "f(a, b)"),
        (expression("lambda {names}: 0", names=["a", "b"]), "lambda a, b: 0"),
        (expression("f(key={names})", names=["a", "b"]), "f(key=(a, b))"),
        (literal('{a} "b"'), r'"{a} \"b\""'),
    ],
)
def test_lists_keywords_and_literals(code, wanted):
    assert Renderer(draft_of("def f(): pass"), "rt").expression_text(code) == wanted


def test_moved_statements_keep_their_comments_and_their_spacing():
    draft = draft_of(COMMENTED)
    branch = draft.node.body[0]
    code = statements("def arm():\n    {body}\nrun({test}, arm)", body=Moved(branch.body, {}), test=branch.test)
    assert text_after(draft, Replace(branch, code)).split("\n") == [
        "def f(x):",
        "    # Why.",
        "    # The test.",
        "    def arm():",
        "        # Inside.",
        "        y = {  'odd':1 }  # Trailing.",
        "    run(x, arm)",
        "    return y",
    ]


def test_a_node_inside_moved_code_can_be_replaced():
    draft = draft_of(COMMENTED)
    branch = draft.node.body[0]
    change = Replace(branch, Moved([branch], {branch.test: expression("not x")}, with_comments=False))
    assert text_after(draft, change) == COMMENTED.replace("if x:", "if not x:")


def test_an_inserted_statement_does_not_part_a_comment_from_its_code():
    draft = draft_of(COMMENTED)
    change = InsertBefore(draft.node.body[0], statements("y = None"))
    assert text_after(draft, change) == COMMENTED.replace("    # Why.", "    y = None\n    # Why.")


def test_a_replaced_elif_becomes_an_else():
    draft = draft_of("def f(x):\n\tif x:\n\t\ty = 1\n\telif z:\n\t\ty = 2")
    change = Replace(draft.node.body[0].orelse[0], statements("y = pick()"))
    assert text_after(draft, change) == "def f(x):\n\tif x:\n\t\ty = 1\n\telse:\n\t\ty = pick()"


def test_a_new_decorator_is_the_innermost():
    draft = draft_of("@outer\ndef f():\n    pass")
    assert text_after(draft, Decorate(draft.node, expression("{rt}.inner"))) == "@outer\n@rt.inner\ndef f():\n    pass"


def test_each_line_remembers_its_line_in_the_file():
    draft = draft_of("\n\ndef f(x):\n    x = x + 1\n    return x")
    first = draft.node.body[0]
    after = edited(draft, Replace(first, statements("a = 1\nb = 2\n{old}", old=first)))
    assert [after.origin(statement.lineno) for statement in after.node.body] == [4, 4, 4, 5]
