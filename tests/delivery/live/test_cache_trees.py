"""Saved programs name a cache by its pytree registration, which the whole process shares."""

import importlib
import json
import sys

import pytest
import torch
import transformers
from support.models import IS_V5, dynamic_llama, token_ids
from torch.utils import _pytree as pytree
from transformers import cache_utils

import rewriter
from rewriter.delivery.plans import cache_trees

pytestmark = pytest.mark.releases
EXECUTORCH = "transformers.integrations.executorch"
has_a_format = pytest.mark.skipif(not hasattr(cache_utils, "DynamicLayer"), reason="this release registers no cache")


@pytest.fixture(autouse=True)
def new_process(monkeypatch):
    """Forgets who registered or imported what, now and whenever the test calls it."""
    tables = [pytree.SUPPORTED_NODES, pytree.SUPPORTED_SERIALIZED_TYPES, pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE]
    tables.append(torch.fx._pytree.SUPPORTED_NODES)
    before = [dict(table) for table in tables]
    monkeypatch.setattr(pytree, "_cxx_pytree_exists", False)

    def forget():
        for table in tables:
            for key in [key for key in table if "transformers.cache_utils" in str(key)]:
                del table[key]
        for name in (EXECUTORCH, "transformers.exporters"):
            monkeypatch.delitem(sys.modules, name, raising=False)
        pytree.treespec_loads.cache_clear()

    forget()
    yield forget
    forget()
    for table, entries in zip(tables, before, strict=True):
        table.update(entries)


def filled(**changes):
    with torch.no_grad():
        return dynamic_llama(**changes)(token_ids(5), use_cache=True).past_key_values


def dumped(cache):
    return pytree.treespec_dumps(pytree.tree_structure(cache))


def register_for_executorch():
    importlib.import_module(EXECUTORCH).register_dynamic_cache_export_support()


@has_a_format
def test_a_cache_is_saved_as_transformers_saves_it(new_process):
    cache = filled()
    cache_trees.register_caches(dynamic_llama())
    ours = dumped(cache)
    new_process()
    if IS_V5:
        importlib.import_module("transformers.exporters.exporter_dynamo").register_pytree_node(type(cache))
    else:
        register_for_executorch()
    assert ours == dumped(cache)


@has_a_format
@pytest.mark.parametrize("related", [False, True])
def test_the_format_of_executorch_can_be_chosen(new_process, related):
    cache = filled()
    register_for_executorch()
    stock = dumped(cache)
    new_process()
    if related:
        importlib.import_module(EXECUTORCH)
    cache_trees.register_caches(dynamic_llama() if related else torch.nn.Linear(2, 2))
    register_for_executorch()
    assert dumped(cache) == stock and pytree.treespec_loads(stock) == pytree.tree_structure(cache)


@has_a_format
def test_a_sliding_window_is_not_lost():
    cache = filled(sliding_window=3)
    cache_trees.register_caches(dynamic_llama())
    again = pytree.tree_unflatten(pytree.tree_leaves(cache), pytree.treespec_loads(dumped(cache)))
    assert again.get_seq_length() == 5 and again.layers[0].keys.shape[2] == 2


@pytest.mark.parametrize("related", [False, True])
def test_format_1_still_loads_as_an_output_and_as_an_input(related):
    rewriter.rewrite(dynamic_llama() if related else torch.nn.Linear(2, 2))
    context = json.dumps({"format": 1, "children": ["table"], "constants": ["dict", [["length", 3]]]})
    leaf = {"type": None, "context": None, "children_spec": []}
    node = {"type": "transformers.cache_utils.DynamicCache", "context": context, "children_spec": [leaf]}
    spec = pytree.treespec_loads(json.dumps([1, node]))
    cache = pytree.tree_unflatten([torch.ones(2)], spec)
    assert type(cache) is transformers.DynamicCache and cache.length == 3 and cache.table.sum() == 2
    assert pytree.tree_structure(cache) == spec
