"""Which attributes one forward pass writes for the next to read."""

import pytest
from support.analysed import Analysed

from rewriter.analysis.kept_objects import kept_objects
from rewriter.analysis.state import State, state_of

INIT = "self.steps, self.last, self.table, self.seen = 0, torch.zeros(4), None, []"
STATES = {
    "a counter": ("self.steps += 1\nreturn x * self.steps", State(carried=("steps",))),
    "read, then written": ("y = x + self.last\nself.last = x\nreturn y", State(("last",), ("last",))),
    "written on one path": ("if x.any():\n    self.last = x\nreturn self.last", State(("last",), ("last",))),
    "written, then read": ("self.last = x\nreturn self.last + 1", State(cached=("last",))),
    "a constant table": (
        "if self.table is None:\n    self.table = torch.arange(4)\nreturn x + self.table",
        State(cached=("table",)),
    ),
    "moved to a device": ("self.last = self.last.to(x.device)\nreturn x + self.last", State(cached=("last",))),
    "never read": ("self.last = x\nreturn x", State()),
    "never written": ("return x + self.last", State()),
}


@pytest.mark.parametrize("name", STATES)
def test_the_state_of_a_module(name):
    forward, wanted = STATES[name]
    model = Analysed(forward, INIT)
    assert state_of(model.program, set(model.units["Model.forward"].receivers())) == wanted


def test_a_write_knows_whether_tensor_values_decide_it_and_whether_it_accumulates():
    model = Analysed("self.steps += 1\nif x.any():\n    self.last = x\nreturn x", INIT)
    found = {store.name: (store.decided, store.accumulates) for store in model.facts.stores.values()}
    assert found == {"steps": (False, True), "last": (True, False)}


@pytest.mark.parametrize(("start", "kept"), [("self.seen", 1), ("SEEN", 1), ("[]", 0)])
def test_a_list_is_state_if_it_outlives_the_call(start, kept):
    model = Analysed(f"seen = {start}\nseen.append(x)\nreturn sum(seen)", INIT, "SEEN = []")
    assert len(kept_objects(model.program)) == kept
