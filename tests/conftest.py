import gc
import os
import tempfile

import pytest

# A fault in a rule fails the test, where a user would get a refusal. No test reads the user's own cache.
os.environ["REWRITER_DEBUG"] = "1"
_cache = tempfile.TemporaryDirectory(prefix="rewriter-cache-")
os.environ["REWRITER_CACHE_DIR"] = _cache.name
# Tracing allocates much, and each full collection walks all that torch and transformers have imported.
gc.set_threshold(100_000, 20, 100)


def pytest_collection_modifyitems(items):
    """Runs the tests of JAX sources last. Once jax runs, the checker cannot fork, and has to import torch anew."""
    items.sort(key=lambda item: item.path.parent.name == "jax_source")
    gc.freeze()


@pytest.fixture(scope="session")
def jax_process():
    from support.jax_process import JaxProcess

    process = JaxProcess()
    yield process
    process.close()


@pytest.fixture
def define(tmp_path):
    """Import source text as a module with a file behind it."""
    from support.modules import import_text

    return lambda text: import_text(text, tmp_path)
