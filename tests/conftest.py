import os
import tempfile

import pytest

# A fault in a rule fails the test, where a user would get a refusal. No test reads the user's own cache.
os.environ["REWRITER_DEBUG"] = "1"
_cache = tempfile.TemporaryDirectory(prefix="rewriter-cache-")
os.environ["REWRITER_CACHE_DIR"] = _cache.name


@pytest.fixture
def define(tmp_path):
    """Import source text as a module with a file behind it."""
    from support.modules import import_text

    return lambda text: import_text(text, tmp_path)
