import os
import subprocess
import sys
import time

import pytest
import torch
from torch import nn

import rewriter


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        x = self.layer(x)
        if x.sum() > 0:
            return x.sin()
        return x.cos()


class Where(Gate):
    def forward(self, x):
        x = self.layer(x)
        return torch.where(x.sum() > 0, x.sin(), x.cos())


CALLS = [(torch.full((2, 4), 9.0),), (torch.full((2, 4), -9.0),), (torch.ones(5, 4),)]


def traced(original, rewritten, targets, calls=CALLS, **options):
    rewritten.load_state_dict(original.state_dict())
    return rewriter.check(original.eval(), rewritten.eval(), calls, targets=targets, explore=False, **options)


@pytest.mark.parametrize(
    "target", ["compile", "export", "fx", "onnx", "jax", "jax.export", pytest.param("aoti", marks=pytest.mark.serving)]
)
def test_before_and_after(target):
    report = traced(Gate(), Where(), [target])
    (row,) = report.tracers
    assert report.ok and (row.original.status, row.rewritten.status) == ("fails", "ok"), report
    assert row.original.place.startswith(__file__) and row.original.place.endswith("if x.sum() > 0:")
    assert "torchax" not in sys.modules
    if target == "compile":
        assert (row.original.graphs, row.rewritten.graphs, row.rewritten.breaks) == (2, 1, 0)
        assert row.rewritten.recompiles == 1


class BySize(Where):
    def forward(self, x):
        return super().forward(x) * (2 if x.shape[0] > 3 else 1)


class OtherWhenTraced(Where):
    def forward(self, x):
        return super().forward(x) + (1 if torch.compiler.is_compiling() else 0)


class Checked(Where):
    def forward(self, x):
        if not torch.compiler.is_compiling() and x.isnan().any():
            raise ValueError("NaN")
        return super().forward(x)


def test_a_program_that_refuses_another_size_is_pinned_and_traced_again():
    report = traced(BySize(), BySize(), ["export"])
    assert report.ok and report.tracers[0].rewritten.status == "pinned"
    assert "call 2" in report.tracers[0].rewritten.detail


def test_other_numbers_under_a_tracer_are_wrong():
    report = traced(Where(), OtherWhenTraced(), ["export"])
    assert not report.ok
    assert (report.tracers[0].original.status, report.tracers[0].rewritten.status) == ("ok", "wrong")


def test_a_rejection_that_the_trace_drops_is_wrong():
    report = traced(Checked(), Checked(), ["export"], [CALLS[0], (torch.full((2, 4), torch.nan),)])
    assert report.tracers[0].rewritten.detail == "call 1: accepts what the original rejects"


class Misbehaves(Where):
    def __init__(self, how):
        super().__init__()
        self.how = how

    def forward(self, x):
        if isinstance(x, torch.fx.Proxy):
            os._exit(7) if self.how == "crash" else time.sleep(600)
        return super().forward(x)


@pytest.mark.parametrize(
    ("how", "timeout", "detail"), [("crash", 300, "crashed with status 7"), ("hang", 1, "timed out")]
)
def test_a_crash_or_a_hang_costs_one_result(how, timeout, detail):
    report = traced(Misbehaves(how), Where(), ["fx"], timeout=timeout)
    assert detail in report.tracers[0].original.detail
    assert how == "hang" or report.ok


def test_a_missing_extra_is_not_run_and_names_its_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    (row,) = traced(Gate(), Where(), ["onnx"]).tracers
    assert row.rewritten.status == "not run" and "pip install 'trace-rewriter[onnx]'" in row.rewritten.detail


SCRIPT = """
import copy, dataclasses, importlib.util, sys, torch, rewriter
from rewriter.checker.calls import Call
from rewriter.checker.tracing import isolation, replay

spec = importlib.util.spec_from_file_location("by_path", sys.argv[1])
by_path = sys.modules["by_path"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(by_path)
SCALE = 2

@dataclasses.dataclass
class Settings:
    shift: float = 1.0

class Net(by_path.Where):
    settings = Settings()

    def forward(self, x):
        if x.max() > 0:
            x = x * SCALE
        return super().forward(x) + self.settings.shift

original = Net()
rewritten = rewriter.rewrite(copy.deepcopy(original))
isolation.can_fork = lambda: False
job = replay.Job("compile", "eager", original, rewritten, [Call(call) for call in by_path.CALLS])
print(isolation.run_isolated(job, 600))
"""


def test_a_fresh_interpreter_gets_classes_from_main_and_from_a_path(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    result = subprocess.run([sys.executable, tmp_path / "script.py", __file__], capture_output=True, text=True)
    assert result.stdout.startswith("TracerResult(status='ok'"), result.stdout + result.stderr


class Counting(Where):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.calls


@pytest.mark.parametrize("state", ["keep", "fresh"])
def test_a_saved_program_is_judged_by_the_state_that_was_asked_for(state):
    (row,) = traced(Counting(), rewriter.rewrite(Counting(), state=state), ["saved"]).tracers
    assert (row.original.status, row.rewritten.status) == ("wrong", "ok")


@torch.library.custom_op("rewriter_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


doubled.register_fake(torch.empty_like)


class NeedsThisProcess(Where):
    def forward(self, x):
        return doubled(super().forward(x))


def test_a_program_that_loads_only_in_this_process_fails():
    exported, saved = traced(NeedsThisProcess(), NeedsThisProcess(), ["export", "saved"], CALLS[:1]).tracers
    assert exported.rewritten.status == "ok"
    assert saved.rewritten.status == "fails" and "does not load without the rewriter" in saved.rewritten.detail


def test_generate_is_not_run_on_what_is_no_language_model():
    assert traced(Where(), Where(), ["generate"]).tracers[0].rewritten.status == "not run"
