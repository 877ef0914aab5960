"""How the engine runs rules on a function, shown with small rules that rename tensor methods."""

import ast
import dataclasses

import pytest

from rewriter import rewrite_source
from rewriter.engine.code import Replace, expression
from rewriter.engine.rule import Edit, Example, Refusal, Rule, Stage
from rewriter.tracers import EVERY_TRACER

SOURCE = Example("y = x.sin()\nreturn y").source()
LINE = SOURCE.split("\n").index("        y = x.sin()") + 1


def calls_of(subject, method):
    calls = [node for node in subject.find(ast.Call) if isinstance(node.func, ast.Attribute)]
    return [node for node in calls if node.func.attr == method]


def replacing(name, method, template, stage=Stage.LOWER, blocks=EVERY_TRACER, prepares=False, **details):
    """Return a rule that replaces `tensor.method()` with the template."""

    def run(subject):
        for node in calls_of(subject, method):
            change = Replace(node, expression(template, tensor=node.func.value))
            yield Edit(node, f"It calls `{method}`.", [change], prepares=[node] if prepares else (), **details)

    return Rule(name, "", stage, blocks, run)


def refusing(name, method, **details):
    def run(subject):
        return [Refusal(node, f"It calls `{method}`.", "Do not.", **details) for node in calls_of(subject, method)]

    return Rule(name, "", Stage.REPORT, EVERY_TRACER, run)


@pytest.fixture
def rewrite(install):
    def run(*rules, source=SOURCE, **options):
        install(*rules)
        return rewrite_source(source, only=[rule.name for rule in rules], **options)

    return run


def summary(findings):
    return [(finding.rule, finding.status, finding.line) for finding in findings]


def test_the_earlier_stage_edits_first(rewrite):
    late = replacing("a-late", "sin", "{tensor}.cos()", Stage.WORKAROUND)
    early = replacing("z-early", "sin", "{tensor}.tan()", Stage.GUARD)
    text, findings = rewrite(late, early)
    assert text == SOURCE.replace("sin", "tan") and summary(findings) == [("z-early", "fixed", LINE)]


def test_an_earlier_stage_runs_again_on_what_a_later_one_wrote(rewrite):
    late = replacing("late", "sin", "{tensor}.cos()", Stage.WORKAROUND)
    early = replacing("early", "cos", "{tensor}.tan()", Stage.GUARD)
    text, findings = rewrite(late, early)
    assert text == SOURCE.replace("sin", "tan")
    assert sorted(summary(findings)) == [("early", "fixed", LINE), ("late", "fixed", LINE)]


def test_edits_that_overlap_are_all_made(rewrite):
    source = Example("return x.sin().sin().sin()").source()
    assert rewrite(replacing("rename", "sin", "{tensor}.cos()"), source=source).text == source.replace("sin", "cos")


def test_statements_that_share_a_line_are_edited(rewrite):
    source = Example("y = x.sin(); z = y.sin()\nreturn z").source()
    text = rewrite(replacing("rename", "sin", "{tensor}.cos()"), source=source).text
    assert ast.dump(ast.parse(text)) == ast.dump(ast.parse(source.replace("sin", "cos")))


def test_rules_that_undo_each_other_are_reported_and_change_nothing(rewrite, monkeypatch):
    monkeypatch.delenv("REWRITER_DEBUG")
    monkeypatch.setattr("rewriter.engine.run.MAX_ROUNDS", 6)
    text, (finding,) = rewrite(replacing("there", "sin", "{tensor}.cos()"), replacing("back", "cos", "{tensor}.sin()"))
    assert text == SOURCE and finding.rule == "internal" and "does not converge" in finding.reason


def test_a_rule_that_matches_its_own_output_is_named(rewrite, monkeypatch):
    monkeypatch.delenv("REWRITER_DEBUG")
    text, (finding,) = rewrite(replacing("grows", "sin", "{tensor}.sin() + 0"))
    assert text == SOURCE and "the rule grows does not converge: it matches its own output" in finding.reason


def test_a_rule_that_raises_costs_one_function(rewrite, monkeypatch):
    source = Example("return helper(x).sin()", outside="def helper(x):\n    return x.sin().tan()").source()
    faulty = Rule("faulty", "", Stage.HOIST, EVERY_TRACER, lambda subject: [1 / 0 for _ in calls_of(subject, "tan")])
    rules = (replacing("rename", "sin", "{tensor}.cos()"), faulty)
    with pytest.raises(ZeroDivisionError):
        rewrite(*rules, source=source)
    monkeypatch.delenv("REWRITER_DEBUG")
    text, findings = rewrite(*rules, source=source)
    assert text == source.replace("helper(x).sin()", "helper(x).cos()")
    assert [(finding.rule, finding.function) for finding in findings if finding.remains] == [("internal", "helper")]


def test_an_edit_that_only_prepares_is_taken_back_if_the_next_rule_refuses(rewrite):
    text, findings = rewrite(replacing("prepare", "sin", "{tensor}.cos()", prepares=True), refusing("refuse", "cos"))
    assert text == SOURCE and summary(findings) == [("refuse", "refused", LINE)]


@pytest.mark.parametrize(
    ("prepares", "refusal"),
    [(False, {}), (True, {"blocks": ("jax",)}), (True, {"is_final": True})],
    ids=["it is a fix of its own", "it serves other tracers", "the refusal is final"],
)
def test_an_edit_stays_beside_a_refusal(rewrite, prepares, refusal):
    edit = replacing("edit", "sin", "{tensor}.cos()", prepares=prepares)
    text, findings = rewrite(edit, refusing("refuse", "cos", **refusal))
    assert text == SOURCE.replace("sin", "cos")
    assert summary(findings) == [("edit", "fixed", LINE), ("refuse", "refused", LINE)]


@pytest.mark.parametrize(
    ("template", "tier"),
    [
        ("{tensor}.cos()", "plain"),
        ("{rt}.underlying_data({tensor})", "helper"),
        ("{rt}.emulate({tensor})", "emulated"),
    ],
)
def test_the_tier_of_an_edit_is_that_of_its_helpers(rewrite, template, tier):
    text, (finding,) = rewrite(replacing("edit", "sin", template))
    assert (finding.status, finding.tier) == ("fixed", tier)
    assert ("from rewriter import runtime as rt" in text) is (tier != "plain")


def test_plain_refuses_an_edit_that_needs_the_emulator(rewrite):
    text, (finding,) = rewrite(replacing("edit", "sin", "{rt}.emulate({tensor})"), plain=True)
    assert text == SOURCE and finding.status == "refused" and "--plain" in finding.advice


@pytest.mark.parametrize(("last", "rule"), [("y", "plain-form"), ("y.tan()", "emulated-form")])
def test_a_function_is_rewritten_again_with_the_emulator_only_if_a_blocker_is_left(rewrite, last, rule):
    plain = dataclasses.replace(replacing("plain-form", "sin", "{tensor}.cos()"), attempt="plain")
    emulated = dataclasses.replace(replacing("emulated-form", "sin", "{rt}.emulate({tensor})"), attempt="emulated")
    other = replacing("other", "tan", "{rt}.emulate({tensor})")
    text, findings = rewrite(plain, emulated, other, source=SOURCE.replace("return y", f"return {last}"))
    assert summary(findings)[0] == (rule, "fixed", LINE) and ("cos" in text) is (rule == "plain-form")


def test_the_runtime_gets_another_name_where_rt_is_taken(rewrite):
    text = rewrite(replacing("edit", "sin", "{rt}.emulate({tensor})"), source=f"{SOURCE}\n\nrt = 1\n").text
    assert "from rewriter import runtime as trace_rt" in text and "y = trace_rt.emulate(x)" in text


def test_an_edit_that_assumes_something_is_made_only_on_request(rewrite):
    rule = replacing("guess", "sin", "{tensor}.cos()", assumes="both are equal")
    text, (finding,) = rewrite(rule)
    assert text == SOURCE and finding.status == "unsafe" and "both are equal" in finding.advice
    text, (finding,) = rewrite(rule, unsafe=True)
    assert text == SOURCE.replace("sin", "cos") and finding.status == "fixed" and "both are equal" in finding.note


@pytest.mark.parametrize(
    ("blocks", "target", "runs"),
    [("onnx", "onnx", True), ("onnx", None, True), ("onnx", "export", False), ("fx", "fx", True), ("fx", None, False)],
)
def test_a_rule_runs_only_for_a_tracer_that_it_serves(rewrite, blocks, target, runs):
    assert (
        rewrite(replacing("edit", "sin", "{tensor}.cos()", blocks=(blocks,)), target=target).text != SOURCE
    ) is runs


@pytest.mark.parametrize(
    ("forward", "left"),
    [
        ("y = x.sin()  # rewriter: skip\nreturn y.sin()", 1),
        ("# rewriter: skip\ny = x.sin()\nreturn y.sin()", 1),
        ("for _ in range(2):  #rewriter:skip\n    x = x.sin()\n    x = x.sin()\nreturn x.sin()", 2),
        ("for _ in range(2):\n    # rewriter: skip\n    x = x.sin()\n    x = x.sin()\nreturn x.sin()", 1),
        ("y = x.sin()  # rewriter: skipped\nreturn y.sin()", 0),
    ],
    ids=["on the line", "above it", "a whole loop", "one statement of a loop", "another word"],
)
def test_a_skip_comment_covers_one_statement(rewrite, forward, left):
    source = Example(forward).source()
    wanted = source.replace("sin", "cos").replace("cos", "sin", left)
    assert rewrite(replacing("rename", "sin", "{tensor}.cos()"), source=source).text == wanted


def test_a_skip_comment_on_a_function_also_silences_its_refusals(rewrite):
    source = SOURCE.replace("def forward(self, x):", "def forward(self, x):  # rewriter: skip")
    assert rewrite(refusing("refuse", "sin"), source=source) == (source, ())
