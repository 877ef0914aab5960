"""What is written, and where."""

import ast
import hashlib
import json
import os
import shutil
import tomllib
from pathlib import Path

import pytest

from rewriter.cli import main
from rewriter.delivery.package import folder
from rewriter.delivery.package.folder import MANIFEST

ODD_NAME = 'it\'s "odd" ``` <b> {{ 1 }} é\nimport os\n```\n# x'


def content(root):
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.fixture
def make(package, toy, unchecked):
    return lambda *words, source=toy: package(source, "--trust-remote-code", *words)


def test_two_runs_write_the_same_bytes_and_the_manifest_lists_them(make, toy, tmp_path):
    assert make("-o", tmp_path / "a") == make("-o", tmp_path / "b") == 0
    files = content(tmp_path / "a")
    assert files == content(tmp_path / "b")
    manifest = json.loads(files.pop(MANIFEST))
    assert manifest["format_version"] == 1 and {"torch", "transformers"} < manifest["versions"].keys()
    assert manifest["files"].keys() == files.keys()
    assert manifest["files"]["README.md"]["sha256"] == hashlib.sha256(files["README.md"]).hexdigest()
    assert manifest["sources"]["toy_layers.py"] == hashlib.sha256((toy / "toy_layers.py").read_bytes()).hexdigest()
    assert b"Without `trust_remote_code=True`" in files["README.md"] and b"```diff" in files["README.md"]


def test_weights_are_linked_and_private_files_stay_behind(make, toy, tmp_path):
    source = shutil.copytree(toy, tmp_path / "source")
    for name in ("vocab.txt", "README.md", ".env", "optimizer.pt", "trainer_state.json"):
        (source / name).write_text(name)
    make("-o", tmp_path / "out", source=source)
    assert (tmp_path / "out/model.safetensors").samefile(source / "model.safetensors")
    files = content(tmp_path / "out")
    assert files["vocab.txt"] == b"vocab.txt" and files["README.original.md"] == b"README.md"
    assert not files.keys() & {".env", "optimizer.pt", "trainer_state.json"}


def test_other_files_and_folders_are_kept(make, toy, tmp_path):
    source = shutil.copytree(toy, tmp_path / "source")
    kept = {"1_Pooling/config.json", "2_Dense/model.safetensors", "words.tokenizer", "sparse_linear.pt"}
    left = {"checkpoint-5/config.json", "1_Pooling/.token", "onnx/model.onnx", "tf_model.h5", "pytorch_model.bin"}
    for name in kept | left:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    assert make("-o", source / "out", source=source) == make("-o", source / "out", source=source) == 0
    files = content(source / "out")
    assert all(files[name] == name.encode() for name in kept)
    assert not files.keys() & left and not (source / "out/out").exists()


@pytest.mark.parametrize("output", ["loop", "loop/inside"])
def test_a_loop_of_links_as_the_output_is_one_line(make, tmp_path, capsys, output):
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "model.py").write_text("x = 1\n")
    assert make("-o", tmp_path / output) == 2
    assert main(["rewrite", str(tmp_path / "model.py"), "-o", str(tmp_path / output)]) == 2
    assert len(capsys.readouterr().err.splitlines()) == 2 and (tmp_path / "loop").is_symlink()


def test_a_new_package_replaces_the_old_and_keeps_what_the_user_added(make, tmp_path):
    make("-o", tmp_path)
    (tmp_path / ".git/refs").mkdir(parents=True)
    (tmp_path / "notes.rst").write_text("mine")
    assert make("-o", tmp_path, "--no-weights") == 0
    assert not (tmp_path / "model.safetensors").exists() and "no weights" in (tmp_path / "README.md").read_text()
    assert (tmp_path / "notes.rst").read_text() == "mine" and (tmp_path / ".git/refs").is_dir()


def test_the_default_folder_is_under_generated(make, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert make() == 0 and (tmp_path / "generated/traceable_toy/config.json").is_file()


@pytest.mark.parametrize("step", [1, 2])
def test_ctrl_c_during_the_swap_leaves_the_old_folder_whole(tmp_path, monkeypatch, step):
    out, rename, calls = tmp_path / "out", Path.rename, []
    folder.fill(out, {MANIFEST: b'{"format_version": 1, "files": {"old.py": {}}}', "old.py": b"old"})
    before = content(tmp_path)

    def interrupted(source, target):
        calls.append(source)
        if len(calls) == step:
            raise KeyboardInterrupt
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt), folder.workplace(out) as scratch:
        folder.replace(out, {"new.py": b"new"}, scratch)
    assert content(tmp_path) == before and os.listdir(tmp_path) == ["out"]


@pytest.mark.parametrize(
    "files, message",
    [
        ({"out/mine.txt": b"mine"}, "not an earlier package"),
        ({f"out/{MANIFEST}": b"[1"}, "not an earlier package"),
        ({f"out/{MANIFEST}": b'{"format_version": 2, "files": {}}'}, "format 2"),
        ({"out": b"a file"}, "not a folder"),
    ],
)
def test_an_unfit_destination_is_refused_and_left_alone(make, tmp_path, capsys, files, message):
    folder.fill(tmp_path, files)
    assert make("-o", tmp_path / "out") == 2
    assert message in capsys.readouterr().err and content(tmp_path) == files


def test_a_destination_that_cannot_be_made_is_one_line(make, tmp_path, capsys):
    (tmp_path / "file").write_text("")
    assert make("-o", tmp_path / "file/out") == 2
    assert len(capsys.readouterr().err.splitlines()) == 1


@pytest.mark.parametrize(
    "words", [("--targets", "tpu"), ("--timeout", "nan"), ("--target", "fx"), ("--only", "no-such-rule")]
)
def test_bad_options_are_usage_errors(make, tmp_path, words):
    assert make("-o", tmp_path / "out", *words) == 2 and not list(tmp_path.iterdir())


@pytest.mark.parametrize("form", ["hub", "pip"])
def test_names_and_config_strings_stay_text(make, toy, tmp_path, monkeypatch, form):
    source = shutil.copytree(toy, tmp_path / ODD_NAME / "The Toy v1.0")
    config = json.loads((source / "config.json").read_text()) | {"_name_or_path": "../up", "note": ODD_NAME}
    (source / "config.json").write_text(json.dumps(config))
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    assert make("--format", form, "--config", f"note={json.dumps(ODD_NAME)}", source=source) == 0

    (out,) = (tmp_path / "work/generated").iterdir()
    assert out.name.startswith("traceable_the_toy_v1_0") and sorted(os.listdir(tmp_path)) == [ODD_NAME, "work"]
    entry = ast.parse(next(out.rglob("traceable_model.py")).read_text())
    assert "import os" not in map(ast.unparse, entry.body)
    assert json.loads((out / MANIFEST).read_text())["model"] == str(source)
    assert not {"import os", "# x"} & set((out / "README.md").read_text().splitlines())
    if form == "pip":
        assert tomllib.loads((out / "pyproject.toml").read_text())["project"]["name"] == "traceable-the-toy-v1-0"


def test_a_shard_outside_the_checkpoint_is_refused(make, toy, tmp_path, capsys):
    source = shutil.copytree(toy, tmp_path / "source")
    (source / "model.safetensors").rename(tmp_path / "outside.safetensors")
    keys = ("embed.weight", "block.linear.weight", "block.linear.bias")
    index = {"metadata": {}, "weight_map": dict.fromkeys(keys, "../outside.safetensors")}
    (source / "model.safetensors.index.json").write_text(json.dumps(index))
    assert make("-o", tmp_path / "deep/out", source=source) == 2
    assert "outside.safetensors" in capsys.readouterr().err and not list((tmp_path / "deep").iterdir())
