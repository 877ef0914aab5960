"""Where an import goes, and how a block of them is written."""

import pytest

from rewriter.delivery.imports import import_groups, import_lines, with_import
from rewriter.sources.module import SourceModule


@pytest.mark.parametrize(
    ("before", "statement", "after"),
    [
        ("import os\n\nfrom torch import nn\n", "import torch", "import os\n\nimport torch\nfrom torch import nn\n"),
        ("import os\n", "import torch", "import os\n\nimport torch\n"),
        ("from .utils import a, c\n", "from .utils import b", "from .utils import a, b, c\n"),
        ('"""Text."""\n\nx = 1\n', "import torch", '"""Text."""\n\nimport torch\n\nx = 1\n'),
        (
            'import os\n\nos.environ["THREADS"] = "1"\nfrom torch import nn\n',
            "import torch",
            'import os\n\nos.environ["THREADS"] = "1"\nimport torch\nfrom torch import nn\n',
        ),
    ],
)
def test_an_import_goes_where_isort_puts_it_and_below_what_prepares_torch(before, statement, after):
    assert with_import(SourceModule(before, "m.py", "m"), statement, 119).text == after


def test_a_block_has_the_sections_of_isort():
    entries = [(".own", "b"), ("", "torch"), ("typing", "Any"), (".own", "a"), ("__future__", "annotations")]
    assert import_groups(import_lines(entries)) == [
        "from __future__ import annotations",
        "from typing import Any",
        "import torch",
        "from .own import a, b",
    ]
