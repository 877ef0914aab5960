import copy
import dataclasses
import json
import wave

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import rewriter
from rewriter.checker.processed import processed_call
from rewriter.checker.reporting.page import DiffRow, side_by_side
from rewriter.checker.results import Site
from rewriter.cli import main
from rewriter.errors import UsageError
from rewriter.models import ModelSpec, load_model


class Gate(nn.Module):
    scale = 2

    def forward(self, x):
        if x.sum() > 0:
            x = x * self.scale
        return x


@pytest.fixture(scope="module")
def pair():
    original = nn.Sequential(nn.Linear(2, 2), Gate(), nn.Linear(2, 2))
    rewritten = rewriter.rewrite(copy.deepcopy(original))
    rewritten[1].scale = 3
    return original, rewritten


def test_a_mismatch_names_the_submodule_and_the_edit_and_can_be_replayed(pair, tmp_path):
    report = rewriter.check(*pair, save_to=tmp_path / "saved")
    (mismatch,) = report.mismatches
    assert not report and mismatch.module == "1 (Gate)"
    assert len(mismatch.edits) == 1 and mismatch.edits[0].startswith(__file__)
    assert {row.rewritten.status for row in report.tracers} == {"not run"}
    again = rewriter.check(*pair, mismatch.saved_calls, targets=(), explore=False)
    assert again.mismatches[0].message == mismatch.message


def test_keep_going_runs_the_rest(pair):
    report = rewriter.check(*pair, targets=(), keep_going=True)
    assert {"sizes", "gradients", "bfloat16"} <= {mismatch.comparison for mismatch in report.mismatches}


def test_source_and_names_stay_text_in_the_page(pair):
    report = rewriter.check(*pair, targets=())
    markup = "<script>alert(1)</script>"
    finding = dataclasses.replace(report.sites[0].finding, reason=markup, function=markup, diff=f"@@\n-{markup}\n+b")
    page = dataclasses.replace(report, model=markup, sites=(Site(finding, ("line",)),)).to_html()
    assert "<script" not in page and page.count("&lt;script&gt;") == 5
    assert "unverified: never ran" in page and "://" not in page


def test_side_by_side():
    rows = side_by_side("--- a\n+++ b\n@@ -1,2 +1,3 @@\n same\n-old\n+new\n+more\n")
    assert rows == [DiffRow("same", "same", False), DiffRow("old", "new", True), DiffRow(None, "more", True)]


def test_the_command_on_dynamic_rope(tmp_path, capsys):
    rope = [
        "--config",
        'rope_scaling={"rope_type": "dynamic", "factor": 2.0}',
        "--config",
        "max_position_embeddings=16",
    ]
    small = ["--config", "hidden_size=16", "--config", "head_dim=8", "--config", "num_hidden_layers=1"]
    status = main(
        ["check", "llama", *rope, *small, "--targets", "export", "--json", "--html", str(tmp_path / "r.html")]
    )
    output = capsys.readouterr()
    report = json.loads(output.out)
    assert status == 0 and report["ok"] and report["format_version"] == 1
    assert [report["tracers"][0][role]["status"] for role in ("original", "rewritten")] == ["fails", "ok"]
    assert any(site["verified"] and "rope" in site["finding"]["path"] for site in report["sites"])
    assert "checking padding" in output.err and 'class="diff"' in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize(
    "words", [["--targets", "tvm"], ["--inputs", "missing"], ["--html", "no/such/folder.html"], ["--config", "x"]]
)
def test_bad_usage_is_one_line_and_status_2(words, capsys):
    assert main(["check", "llama", *words]) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1


@pytest.mark.download
def test_calls_from_text_sound_and_images(tmp_path):
    with wave.open(str(tmp_path / "a.wav"), "wb") as file:
        file.setparams((2, 2, 8000, 0, "NONE", ""))
        file.writeframes((np.sin(np.arange(8000)) * 9000).astype("<i2").tobytes())
    Image.new("RGB", (30, 20), "red").save(tmp_path / "a.png")

    def output(name, texts=(), images=(), sounds=(), **overrides):
        spec = ModelSpec(name, overrides, tiny=True)
        model = load_model(spec)
        with torch.no_grad():
            return processed_call(model, spec, texts, images, sounds).on(model)[0]

    assert len(output("distilbert/distilgpt2", ["Hi", "A longer text"], vocab_size=50257)) == 2
    assert len(output("google/vit-base-patch16-224", images=[str(tmp_path / "a.png")], image_size=224)) == 1
    assert len(output("openai/whisper-tiny", sounds=[str(tmp_path / "a.wav")], max_source_positions=1500)) == 1
    with pytest.raises(UsageError, match="as a PCM WAV file"):
        output("openai/whisper-tiny", sounds=[str(tmp_path / "a.png")])
