"""The wheel holds all of the product, and works outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
HOMES = {"rewriter": "rewriter", "transforms": "rewriter/transforms", "templates": "rewriter/templates"}
MODEL = "class Gate:\n    def forward(self, x):\n        return x / 255 if x.max() > 1 else x\n"


def test_the_wheel_is_complete_and_rewrites_a_file(tmp_path):
    source, wanted = tmp_path / "source", set()
    for folder, home in HOMES.items():
        copy = shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
        wanted |= {f"{home}/{file.relative_to(copy).as_posix()}" for file in copy.rglob("*") if file.is_file()}
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, source], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == wanted
        wheel.extractall(tmp_path / "site")

    script = "import rewriter.transforms as t, rewriter.cli as c; print(t.__file__); c.main(['rewrite', '-'])"
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    done = subprocess.run(
        [sys.executable, "-c", script], input=MODEL, cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.stdout.startswith(str(tmp_path / "site")) and "rt.where(" in done.stdout
