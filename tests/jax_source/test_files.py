"""Which code of a file is taken for traced JAX, and what the commands say of it. Nothing here is run under jit."""

import inspect
import re
import subprocess
from pathlib import Path

import pytest

from rewriter import rewrite_source
from rewriter.cli import main

HEADER = "import jax\nimport jax.numpy as jnp\nimport numpy as np\n\n\n"


def rewritten(code, header=HEADER, **options):
    source = header + inspect.cleandoc("\n" + code) + "\n"
    text, findings = rewrite_source(source, **options)
    return source, text, findings


LEFT_ALONE = {
    "a training loop": """
        @jax.jit
        def step(w):
            return w - jax.grad(lambda w: (w * w).sum())(w) / 4, (w * w).sum()

        def fit(w, tolerance):
            for _ in range(100):
                w, loss = step(w)
                if loss < tolerance:
                    break
            return w

        if fit(jnp.ones(2), 0.1).sum() > 1:
            print("diverged")
    """,
    "flags that are declared": """
        from functools import partial
        STATIC = (1,)

        @partial(jax.jit, static_argnames="train")
        def first(x, train):
            return x * 2 if train else x

        second = jax.jit(first, static_argnums=STATIC)
        third = jax.jit(lambda x, n: x[:n], static_argnums=-1)
    """,
    "a flag that is bound, or never passed": """
        from functools import partial

        def run(x, train=False):
            return x * 2 if train else x

        first = jax.checkpoint(partial(run, train=True))
        y = jax.checkpoint(run)(jnp.ones(2))
    """,
    "shapes, None and the keys of a tree": """
        @jax.jit
        def run(params, x, mask=None):
            if mask is not None and x.ndim > 1 and jnp.shape(x)[0] > 1 and x.size and "bias" in params:
                x = x * mask
            for name, weight in params.items():
                if name.startswith("scale") or name == "gain":
                    x = x * weight
            return x.reshape(int(np.prod(x.shape)))
    """,
    "code that tests for a tracer": """
        def run(x):
            if not isinstance(x, jax.core.Tracer) and jnp.isnan(x).any():
                raise ValueError("NaN")
            return x
    """,
    "a callback": """
        def warn(x):
            if jnp.isnan(x).any():
                raise ValueError("NaN")

        @jax.jit
        def run(x):
            jax.debug.callback(warn, x)
            return x
    """,
    "an object that lives inside the trace": """
        class Total:
            def __init__(self):
                self.value = 0

            def add_up(self, x):
                self.value = self.value + x

        @jax.jit
        def run(x):
            total = Total()
            total.add_up(x)
            return total.value
    """,
    "a skipped statement": """
        def run(x):
            if x.sum() > 0:  # rewriter: skip
                x = -x
            return x
    """,
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_what_is_no_blocker_is_left_alone(name):
    source, text, findings = rewritten(LEFT_ALONE[name])
    assert (text, findings) == (source, ())


def test_a_function_can_be_skipped_by_name():
    code = "def first(x):\n    return x if x.sum() > 0 else -x\n\n\ndef second(x):\n    return x if x.any() else -x"
    _, text, findings = rewritten(code, skip=["first"])
    assert [finding.function for finding in findings] == ["second"]
    assert "x if x.sum() > 0 else -x" in text and "+    return jnp.where(x.any(), x, -x)" in findings[0].diff


def test_each_leak_is_named():
    code = """
        CACHE = {}
        last = None

        class Encoder:
            def __call__(self, x):
                self.activations = jnp.tanh(x)
                self.calls = 1
                return x

        def remember(x):
            global last
            last = x * 2
            CACHE["x"] = x

        encode = jax.jit(Encoder())

        @jax.jit
        def run(x):
            rows = []

            def body(carry, row):
                rows.append(row)
                return carry, row

            remember(x)
            return jax.lax.scan(body, 0.0, x)
    """
    source, text, findings = rewritten(code)
    assert text == source and {finding.rule for finding in findings} == {"jax-leaked-tracer"}
    assert [f.reason.split("`")[1] for f in findings] == ["self.activations", "last", "CACHE['x']", "rows"]


def test_a_trax_layer_inside_a_compiled_function_is_named():
    code = "layer = tl.BatchNorm()\n\n\n@jax.jit\ndef run(x):\n    return layer(x)"
    _, _, findings = rewritten(code, "import jax\nfrom trax import layers as tl\n\n")
    assert [(finding.rule, finding.status) for finding in findings] == [("jax-leaked-tracer", "refused")]


def test_scan_points_at_host_transfers_without_failing(tmp_path, capsys):
    code = """
        @jax.jit
        def gradient(params):
            return jax.grad(lambda p: (p["w"] ** 2).sum())(params)

        def train_step(params):
            params = jax.tree.map(lambda p, g: p - g, params, gradient(params))
            return jax.tree.map(np.asarray, params)

        def train(params):
            for _ in range(3):
                params = jax.device_put(train_step(params), jax.devices("cpu")[0])
            return jax.device_get(params)
    """
    (tmp_path / "train.py").write_text(rewritten(code)[0])
    assert main(["scan", str(tmp_path), "--format", "concise", "--no-cache"]) == 0
    assert re.findall(r"jax-host-transfer.*?`(.*?)`", capsys.readouterr().out) == ["jax.tree.map", "jax.device_put"]


def test_scan_and_rewrite_agree(tmp_path, capsys):
    path = tmp_path / "model.py"
    path.write_text(HEADER + "def head(x, count):\n    return x[:count]\n\n\nfast = jax.jit(head)\n")
    assert main(["scan", str(path), "--format", "json", "--no-cache"]) == 1
    assert "jax-static-arguments" in capsys.readouterr().out
    assert main(["rewrite", str(path), "--in-place"]) == 0
    assert path.read_text().endswith("fast = jax.jit(head, static_argnums=(1,))\n")
    assert main(["scan", str(path), "--no-cache"]) == 0


def test_a_flag_is_followed_into_another_file(tmp_path):
    (tmp_path / "layers.py").write_text("def block(x, train):\n    return (lambda y: y * 2)(x) if train else x\n")
    source = "import jax\nfrom layers import block\n\nfast = jax.jit(lambda x, test: block(x, not test))\n"
    (tmp_path / "model.py").write_text(source)
    text, _ = rewrite_source(source, tmp_path / "model.py")
    assert text.endswith("block(x, not test), static_argnums=(1,))\n")


def test_a_patch_applies_and_keeps_comments(tmp_path):
    path = tmp_path / "model.py"
    code = """
        def run(x, clip):
            while x.max() > 1:
                x = x / 2
            return jnp.clip(x, 0, 1) if clip else x


        saved = jax.checkpoint(
            run,  # It is large.
            prevent_cse=False,
        )
        y = saved(
            jnp.ones(2),  # A batch.
            clip=True,
        )
    """
    source, text, _ = rewritten(code)
    assert "# It is large." in text and "# A batch." in text and "static_argnums=(1,)" in text
    path.write_text(source)
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    assert main(["diff", str(path), "-o", str(tmp_path / "fix.patch")]) == 0
    subprocess.run(["git", "apply", "fix.patch"], cwd=tmp_path, check=True)
    assert path.read_text() == text


def test_jax_that_is_imported_inside_a_function_stays_there():
    code = """
        def run(x):
            import jax.numpy as jnp

            if jnp.min(x) > 0:
                x = jnp.log(x)
            return x
    """
    _, text, _ = rewritten(code, header="")
    assert "jax.lax.cond(" in text and "\n    import jax\n" in text and not re.search("^import", text, re.MULTILINE)


def test_a_missing_import_goes_below_the_header():
    _, text, _ = rewritten(
        "def run(x):\n    return np.log(x) if x.all() else x", "# Licence\nimport jax.numpy as np\n\n\n"
    )
    assert text.startswith("# Licence\nimport jax.numpy as np\nimport jax\n\n\ndef run")


def test_torch_and_jax_in_one_file_each_get_their_own_rules():
    code = """
        def soften(x):
            while x.max() > 1:
                x = x / 2
            return x

        class Model(torch.nn.Module):
            def forward(self, x):
                if x.sum() > 0:
                    x = x.tanh()
                return x

        fast = jax.jit(soften)
    """
    _, text, findings = rewritten(code, "import jax\nimport torch\n\n\n")
    assert [(f.function, f.rule) for f in findings] == [("soften", "jax-loop"), ("Model.forward", "tensor-branch")]
    before, after = text.split("class Model")
    assert "rt." not in before.split("def soften")[1] and "rt.tensor_where(" in after and "jax.lax" not in after
    assert rewrite_source(text).text == text


def test_a_torch_data_loader_does_not_make_a_file_torch():
    _, text, _ = rewritten("def run(x):\n    return x if x.sum() > 0 else -x", "import torch.utils.data\n" + HEADER)
    assert "jnp.where(x.sum() > 0, x, -x)" in text and "runtime" not in text


def test_an_optional_use_of_jax_does_not_make_a_file_jax():
    code = """
        def flip(x):
            return x if x.sum() > 0 else -x

        def to_jax(x):
            import jax.numpy as jnp

            return jnp.asarray(x)
    """
    _, text, _ = rewritten(code, "import torch\n\n\n")
    assert "rt." in text and "jnp.where" not in text and "jax.lax" not in text


def flax_modeling_files():
    transformers = pytest.importorskip("transformers")
    files = sorted(Path(transformers.__file__).parent.glob("models/*/modeling_flax_*.py"))
    if not transformers.__version__.startswith("4.57"):
        pytest.skip("4.57 is the last release with Flax models")
    return files


@pytest.mark.releases
@pytest.mark.slow
def test_the_flax_models_of_transformers_are_left_alone():
    files = flax_modeling_files()
    assert len(files) == 40
    for path in files:
        text, findings = rewrite_source(path.read_text(), path)
        assert text == path.read_text()
        assert not {"internal", "jax-static-arguments"} & {finding.rule for finding in findings}, path


@pytest.mark.releases
def test_their_static_arguments_are_found_again_when_removed():
    path = next(path for path in flax_modeling_files() if path.name == "modeling_flax_bert.py")
    source = path.read_text()
    without = source.replace(", static_argnums=(5, 6, 7)", "")
    assert without != source and rewrite_source(without, path).text == source
