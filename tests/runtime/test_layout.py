"""What each part of the runtime may import, and that helpers load on first use."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

from rewriter import runtime
from rewriter.delivery.bundling import bundle
from rewriter.runtime.names import HOMES, is_emulated
from rewriter.sources.module import SourceModule

FOLDER = Path(runtime.__file__).parent
MODULES = {
    ".".join(path.relative_to(FOLDER).with_suffix("").parts): SourceModule(path.read_text(), str(path))
    for path in FOLDER.glob("*/*.py")
}
MAY_IMPORT = {"core": set(), "fx": {"core"}, "torchax": {"core"}, "emulation": {"core", "fx", "torchax"}}
DOCUMENTED = {"torch._assert", "torch._assert_async", "torch._check"}


def python(script):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_run_one_way(folder):
    origins = {o for name, module in MODULES.items() if name.startswith(folder) for o in module.imports.values()}
    ours = {origin.split(".")[2] for origin in origins if origin.startswith("rewriter.")}
    assert ours - {folder} <= MAY_IMPORT[folder]


def test_private_torch_api_is_in_one_module_and_is_looked_up_when_called():
    for name, module in MODULES.items():
        nodes = [n for n in module.tree.body if name != "core.internals" or not isinstance(n, ast.FunctionDef)]
        paths = {ast.unparse(n) for node in nodes for n in ast.walk(node) if isinstance(n, ast.Attribute)}
        private = {path for path in {*paths, *module.imports.values()} if re.match(r"torch(\.\w+)*\._[^_]", path)}
        assert private <= DOCUMENTED, name


def test_is_emulated_says_which_helpers_import_the_emulator():
    python(
        """
import sys
from rewriter.runtime.names import HOMES, is_emulated
assert "torch" not in sys.modules
from rewriter import runtime
runtime.is_tracing(), runtime.assert_true(True, "")
assert "torch._dynamo" not in sys.modules
for name in HOMES:
    if not is_emulated(name):
        getattr(runtime, name)
assert "rewriter.runtime.emulation" not in sys.modules
runtime.negate
assert sys.modules["rewriter.runtime.emulation.dispatch"].HANDLERS
"""
    )
    for name in filter(is_emulated, HOMES):
        assert getattr(runtime, name).__module__.startswith("rewriter.runtime.emulation."), name


def test_an_unknown_name_is_an_attribute_error():
    assert not hasattr(runtime, "no_such_helper") and set(HOMES) <= set(dir(runtime))


@pytest.mark.parametrize(("name", "most"), [("assert_true", 35), ("is_tracing", 45), ("tensor_cond", 215)])
def test_core_helpers_are_short(name, most):
    assert bundle([name]).definitions.count("\n") <= most


def test_checks_name_no_private_api():
    text = bundle(["assert_true", "assert_false"]).text
    assert set(re.findall(r"torch(?:\.\w+)*\._\w+", text)) == {"torch._assert_async"}


FIRST_USE = """
import sys, torch, rewriter
from rewriter import runtime as rt

class Model(torch.nn.Module):
    def forward(self, x):
        rt.assert_true(x.sum() < 99, "too large")
        x = rt.tensor_cond(x.sum() > 0, torch.sin, torch.cos, (x,))
        return rt.where(rt.negate(x.sum() > 1), torch.neg, torch.exp, (x,))

def forget():
    for name in [name for name in sys.modules if name.startswith("rewriter.runtime.") and name.count(".") > 1]:
        if name.split(".")[2] in ("core", "fx", "torchax", "emulation"):
            del sys.modules[name]
    for name in rt.__all__:
        vars(rt).pop(name, None)

def under_jax(x):
    import jax, numpy
    weights, function = rewriter.import_torchax().extract_jax(Model())
    return lambda x: torch.tensor(numpy.array(jax.jit(function)(weights, (x.numpy(),))))

for trace in (
    lambda x: torch.compile(Model(), fullgraph=True, backend="eager"),
    lambda x: torch.export.export(Model(), (x,), strict=False).module(),
    lambda x: torch.fx.symbolic_trace(Model()),
    under_jax,
):
    forget()
    x = torch.ones(2)
    traced = trace(x)
    torch.testing.assert_close([traced(x), traced(-x / 9), traced(x / 9)], [Model()(y) for y in (x, -x / 9, x / 9)])
"""


def test_the_first_use_may_be_inside_a_tracer():
    python(FIRST_USE)
