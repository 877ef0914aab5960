"""`rewriter rewrite` and `rewriter rules`, on files as people save them."""

import subprocess
import sys

import pytest

import rewriter
from rewriter.cli import main

MODEL = '''\
"""Ünïcode."""
import torch as th


class Modèle(th.nn.Module):  # kept
    def forward(self, x):
        y = {  'odd':1 }   # untouched
        if th.any(x > 0):  # why
            # inside
            x = x.tanh(); x = x + y['odd']
        return x'''


def rewritten(tmp_path, data):
    path = tmp_path / "my model.py"
    path.write_bytes(data)
    path.chmod(0o640)
    assert main(["rewrite", str(path), "--in-place"]) == 0
    assert path.stat().st_mode & 0o777 == 0o640
    return path.read_bytes()


def test_comments_and_other_lines_stay(tmp_path):
    text = rewritten(tmp_path, MODEL.encode()).decode()
    assert "rt.tensor_where(th.any(x > 0)" in text and text.endswith("        return x")
    assert all(kept in text for kept in ("# kept", "y = {  'odd':1 }   # untouched", "# why", "# inside"))
    assert rewritten(tmp_path, text.encode()).decode() == text


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: f"# coding: latin-1\n{text}".encode("latin-1"),
        lambda text: text.replace("    ", "\t").encode(),
    ],
    ids=["crlf", "bom", "coding line", "tabs"],
)
def test_the_way_a_file_is_saved_stays(tmp_path, saved):
    assert rewritten(tmp_path, saved(MODEL)) == saved(rewriter.rewrite_source(MODEL).text)


@pytest.mark.parametrize("content", [b"def broken(:\n", b"\x00\x01\x02", b"\xff\xfe\xfd", None])
def test_unreadable_input_is_one_line_and_the_batch_goes_on(tmp_path, capsys, content):
    bad, good = tmp_path / "bad.py", tmp_path / "good.py"
    if content is not None:
        bad.write_bytes(content)
    good.write_text(MODEL)
    assert main(["rewrite", str(bad), str(good), "--in-place"]) == 2
    assert len([line for line in capsys.readouterr().err.splitlines() if "bad.py" in line]) == 1
    assert "rt.tensor_where" in good.read_text()


def test_a_blocker_in_another_module_is_reported_with_its_command(tmp_path, capsys):
    (tmp_path / "helpers.py").write_text("def flip(x):\n    return x if x.sum() > 0 else -x\n")
    model = "from helpers import flip\n\nclass Model:\n    def forward(self, x):\n        return flip(x)\n"
    (tmp_path / "model.py").write_text(model)
    assert main(["rewrite", str(tmp_path / "model.py"), "-o", str(tmp_path / "out.py")]) == 0
    assert f"rewriter rewrite {tmp_path / 'helpers.py'} --in-place" in capsys.readouterr().err
    assert main(["rewrite", str(tmp_path / "helpers.py"), "--in-place"]) == 0
    assert "rt." in (tmp_path / "helpers.py").read_text()


def test_a_refusal_gives_status_1(tmp_path, capsys):
    (tmp_path / "model.py").write_text(MODEL.replace("x = x.tanh(); ", "open('log'); "))
    assert main(["rewrite", str(tmp_path / "model.py")]) == 1
    assert "model.py:8: refused" in capsys.readouterr().err


def test_deep_nesting_is_refused():
    text = "class Model:\n    def forward(self, x):\n        return " + "x + " * 200 + "x\n"
    assert "nested more than" in rewriter.rewrite_source(text).findings[0].reason


def test_rules_are_listed_and_explained(capsys):
    assert main(["rules"]) == 0 and "tensor-branch" in capsys.readouterr().out
    assert main(["rules", "tensor-branch"]) == 0 and "+        x = rt.tensor_cond(" in capsys.readouterr().out
    assert main(["rules", "no-such-rule"]) == 2


def test_commands_that_read_text_import_neither_torch_nor_transformers(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    script = (
        "import sys; from rewriter.cli import main\n"
        "for command in ('rewrite', 'scan', 'diff'): main([command, 'model.py'])\n"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True)
