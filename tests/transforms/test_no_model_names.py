"""A rule matches what code does, never which model it belongs to."""

import ast
import re
from pathlib import Path

from transformers.models.auto import configuration_auto, modeling_auto

ROOT = Path(__file__).parents[2]
# Model types that are also ordinary words, or the names of torch operations.
WORDS = {
    "clip",
    "canine",
    "clap",
    "bit",
    "align",
    "led",
    "opt",
    "git",
    "sam",
    "van",
    "graph",
    "solar",
    "muse",
    "radio",
}


def model_names_in(source):
    types = set(configuration_auto.CONFIG_MAPPING_NAMES) - WORDS
    classes = [
        name
        for names in modeling_auto.MODEL_MAPPING_NAMES.values()
        for name in (names if isinstance(names, tuple) else [names])
    ]
    stems = {name.removesuffix("Model") for name in classes}
    tree = ast.parse(source)
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    texts = [
        n.value
        for n in ast.walk(tree)
        if isinstance(n, ast.Constant) and isinstance(n.value, str) and n not in docstrings
    ]
    texts += [getattr(node, "id", getattr(node, "attr", "")) for node in ast.walk(tree)]
    words = {word for text in texts for word in re.findall(r"\w+", text)}
    prefixes = {
        match[1]: word
        for word in words
        if (match := re.fullmatch(r"(\w+?)(Model|For[A-Z]|Attention|Config|Rotary)\w*", word))
    }
    return (words & types) | {word for prefix, word in prefixes.items() if prefix in stems}


def test_no_rule_names_a_model():
    folders = ["transforms", "rewriter/analysis", "rewriter/engine", "rewriter/runtime"]
    files = [file for folder in folders for file in (ROOT / folder).rglob("*.py")]
    assert {file.name: found for file in files if (found := model_names_in(file.read_text()))} == {}


def test_the_search_finds_names():
    assert model_names_in('if kind == "llama" or isinstance(m, BertModel): pass') == {"llama", "BertModel"}
