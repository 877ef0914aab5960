"""Other packages add rules through an entry point."""

import sys

import pytest
from support.commands import write

from rewriter import rewrite_source
from rewriter.engine.registry import all_rules
from rewriter.engine.rule import Example, Rule, Stage

RULE = '''
import ast

from rewriter.engine.code import Replace, expression
from rewriter.engine.rule import Edit, Stage, rule


@rule(Stage.RESPELL, blocks=("onnx",))
def negative_method(subject):
    """`tensor.negative()` becomes `-tensor`."""
    for node in subject.find(ast.Call):
        match node.func:
            case ast.Attribute(value=tensor, attr="negative"):
                code = expression("-{tensor}", tensor=tensor)
                yield Edit(node, "The exporter lacks `negative`.", [Replace(node, code)])
'''


@pytest.mark.parametrize("point", ["offered.negation:negative_method", "offered.negation", "offered"])
def test_an_entry_point_names_a_rule_a_module_or_a_package(point, fresh_registry, tmp_path, monkeypatch):
    files = {
        "offered/__init__.py": "",
        "offered/negation.py": RULE,
        "offered-1.dist-info/METADATA": "Name: offered\nVersion: 1\n",
        "offered-1.dist-info/entry_points.txt": f"[rewriter.rules]\nmine = {point}\n",
    }
    write(tmp_path, files)
    monkeypatch.syspath_prepend(tmp_path)
    try:
        assert all_rules()["negative-method"].summary == "`tensor.negative()` becomes `-tensor`."
        assert rewrite_source(Example("return x.negative()").source()).text == Example("return -x").source()
    finally:
        for name in ("offered", "offered.negation"):
            sys.modules.pop(name, None)


def test_rules_run_by_stage_and_those_of_other_packages_come_last_in_theirs(install):
    install(*(Rule(name, "", Stage.GUARD, (), lambda subject: ()) for name in ("b-offered", "a-offered")))
    rules = list(all_rules().values())
    assert [rule.stage for rule in rules] == sorted(rule.stage for rule in rules)
    assert [rule.name for rule in rules if rule.stage is Stage.GUARD][-2:] == ["a-offered", "b-offered"]


def test_the_stages_keep_their_names_of_the_first_release():
    assert Stage.RESPELL is Stage.WORKAROUND and Stage.TIDY is Stage.HOIST
