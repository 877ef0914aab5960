"""A checkpoint that comes with several files of code."""

import json
import shutil
import sys

import pytest
import torch
import transformers
from transformers.dynamic_module_utils import get_imports

from rewriter.delivery.package import code, probe
from rewriter.delivery.package.folder import MANIFEST


@pytest.fixture
def in_this_process(monkeypatch):
    """The steps of the check, without the seconds that a fresh process costs."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("rewriter.delivery.package.checking._run_probe", lambda job, *_: probe._run(job))


def load(folder):
    return transformers.AutoModel.from_pretrained(folder, trust_remote_code=True)


@pytest.mark.releases
def test_every_route_to_an_edit_is_followed(package, toy, tmp_path, unchecked):
    assert package(toy, "--trust-remote-code", "-o", tmp_path / "routes", "--targets", "none") == 0
    model, stock = load(tmp_path / "routes"), load(toy)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    with torch.no_grad():
        model(torch.tensor([[0, 1]]))  # It fills the global variable.
        for ids in torch.randint(30, (40, 1, 2), generator=torch.Generator().manual_seed(0)):
            assert torch.equal(model(ids), stock(ids))
            torch.testing.assert_close(compiled(ids), stock(ids), rtol=0, atol=1e-6)
    assert "The Toy authors" in (tmp_path / "routes" / "toy_functions_rewritten.py").read_text()
    assert (tmp_path / "routes" / "toy_functions.py").read_bytes() == (toy / "toy_functions.py").read_bytes()


def test_the_hub_finds_no_requirement_but_torch_and_transformers(package, toy, tmp_path, unchecked):
    package(toy, "--trust-remote-code", "-o", tmp_path)
    written = [path for path in tmp_path.glob("*.py") if not (toy / path.name).exists()]
    assert "toy_kernels" in (tmp_path / "toy_layers_rewritten.py").read_text()
    assert {name for path in written for name in get_imports(path)} - sys.stdlib_module_names == {
        "torch",
        "transformers",
    }


def test_the_code_runs_only_when_it_is_trusted(package, toy, tmp_path, capsys):
    assert package(toy, "-o", tmp_path / "out") == 2
    assert "--trust-remote-code" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_a_package_is_not_packaged_again(package, toy, tmp_path, unchecked, capsys):
    package(toy, "--trust-remote-code", "-o", tmp_path / "first")
    assert package(tmp_path / "first", "--trust-remote-code", "-o", tmp_path / "second") == 2
    assert "is a package already" in capsys.readouterr().err


def test_a_package_that_differs_is_not_written(package, toy, tmp_path, monkeypatch, capsys, in_this_process):
    write = code.write_overlay

    def faulty(*args):
        overlay = write(*args)
        return overlay._replace(text=overlay.text.replace("2 * ", "3 * ").replace("0.75", "0.5"))

    monkeypatch.setattr(code, "write_overlay", faulty)
    assert package(toy, "--trust-remote-code", "--format", "pip", "--targets", "none", "-o", tmp_path / "out") == 1
    assert "differs from the original in its outputs" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_a_blocker_that_remains_is_written_and_reported(package, toy, tmp_path, in_this_process):
    words = ("--trust-remote-code", "--skip", "Limiter.flip", "--targets", "export")
    assert package(toy, *words, "-o", tmp_path) == 1
    results = {result["name"]: result["passed"] for result in json.loads((tmp_path / MANIFEST).read_text())["check"]}
    assert results == {"weights": True, "outputs": True, "export": False}
    assert "export: **failed**" in (tmp_path / "README.md").read_text()


def test_a_checkpoint_with_missing_weights_is_refused(package, toy, tmp_path, in_this_process, capsys):
    import safetensors.torch

    source = shutil.copytree(toy, tmp_path / "partial")
    weights = safetensors.torch.load_file(toy / "model.safetensors")
    safetensors.torch.save_file(
        {"embed.weight": weights["embed.weight"]}, source / "model.safetensors", {"format": "pt"}
    )
    assert package(source, "--trust-remote-code", "--targets", "none", "-o", tmp_path / "out") == 1
    assert "lacks 2 weight(s)" in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_another_release_gets_a_notice_with_the_command(package, toy, tmp_path, unchecked, monkeypatch):
    package(toy, "--trust-remote-code", "-o", tmp_path / "notice")
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "9.0.0")
    with pytest.warns(UserWarning, match=r"this is 9\.0\.0.*rewriter package .*toy --trust-remote-code -o DIR"):
        load(tmp_path / "notice")


def test_a_package_checks_the_settings_that_its_edits_rest_on(package, toy, tmp_path, unchecked):
    package(toy, "--trust-remote-code", "-o", tmp_path / "settings", "--targets", "none")
    model, stock, ids = load(tmp_path / "settings"), load(toy), torch.tensor([[0, 1]])
    model.block.act.inplace = stock.block.act.inplace = True
    assert torch.equal(model(ids), stock(ids))
    with pytest.raises(RuntimeError, match="act.inplace.* rewrite again"):
        torch.export.export(model, (ids,))
