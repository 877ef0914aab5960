import importlib.metadata
import types

import pytest

from rewriter.engine.registry import all_rules


@pytest.fixture
def fresh_registry():
    all_rules.cache_clear()
    yield
    all_rules.cache_clear()


@pytest.fixture
def install(fresh_registry, monkeypatch):
    """Offer rules as another package would."""

    def offer(*rules):
        points = [types.SimpleNamespace(load=lambda rule=rule: rule) for rule in rules]
        monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: points)
        all_rules.cache_clear()

    return offer
