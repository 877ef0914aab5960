"""What a statement does besides computing values, and whose memory a tensor shares."""

import ast

import pytest
from support.analysed import Analysed

from rewriter.analysis.effects import Draws

INIT = """
self.drop, self.act, self.in_place = nn.Dropout(0.5), nn.ReLU(), nn.ReLU(inplace=True)
self.register_buffer("total", torch.zeros(4))
self.counter = Counter()
"""
OUTSIDE = """
def clear(tensor):
    tensor.zero_()

def clear_copy(tensor):
    tensor.clone().zero_()

def noisy(tensor):
    return tensor + torch.randn_like(tensor)

def first_row(tensor):
    return tensor[0]

def doubled(tensor):
    return tensor * 2

class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x
"""


def effects(statement):
    return Analysed(f"y = x * 3\n{statement}\nreturn y", INIT, OUTSIDE).effects(statement)


def test_arithmetic_has_no_effect():
    found = effects("z = (y + 1).tanh()")
    assert not found.writes and not found.obstacles and not found.blockers and found.may_run_needlessly


@pytest.mark.parametrize(
    ("statement", "changed"),
    [
        ("y.add_(1)", ["y"]),
        ("y += 1", ["y"]),
        ("y[0] = 1", ["y"]),
        ("torch.add(x, 1, out=y)", ["y"]),
        ("F.relu(y, inplace=True)", ["y"]),
        ("self.in_place(y)", ["y"]),
        ("self.total.add_(1)", ["self.total"]),
        ("clear(y)", ["y"]),
        ("y = y + 1", []),
        ("F.relu(y)", []),
        ("self.act(y)", []),
        ("clear_copy(y)", []),
    ],
)
def test_what_is_changed_in_place(statement, changed):
    assert [ast.unparse(node) for node in effects(statement).mutated] == changed


@pytest.mark.parametrize(
    ("call", "draws"),
    [
        ("torch.rand(3)", Draws.ALWAYS),
        ("noisy(y)", Draws.ALWAYS),
        ("self.drop(y)", Draws.IN_TRAINING),
        ("doubled(y)", Draws.NEVER),
    ],
)
def test_random_draws(call, draws):
    assert effects(f"z = {call}").draws is draws


def test_a_write_to_an_attribute_is_found_in_the_code_and_in_a_submodule():
    assert [store.name for store in effects("self.last = y").stores] == ["last"]
    assert list(effects("self.counter(y)").called_stores.values()) == [{("self.counter", "calls")}]


def test_a_lookup_may_fail_and_a_root_may_have_no_gradient():
    lookup, root = effects("z = self.total[y.long()]"), effects("z = y.sqrt()")
    assert lookup.risky and not lookup.may_run_needlessly
    assert root.steep and not root.risky


@pytest.mark.parametrize("statement", ["open('log')", "torch.set_grad_enabled(False)"])
def test_no_graph_can_do_these_conditionally(statement):
    assert effects(statement).obstacles


@pytest.mark.parametrize(
    ("expression", "is_shared"),
    [
        ("y", True),
        ("y.view(-1)", True),
        ("y.T", True),
        ("y[1:]", True),
        ("y.detach()", True),
        ("y.contiguous()", True),
        ("y.float()", True),
        ("y.chunk(2)[0]", True),
        ("self.drop(y)", True),
        ("first_row(y)", True),
        ("y.clone()", False),
        ("y + 1", False),
        ("torch.cat([y, y])", False),
        ("doubled(y)", False),
    ],
)
def test_which_results_may_share_memory_with_their_operand(expression, is_shared):
    own, result = Analysed(f"y = x * 3\nz = {expression}\nreturn y, z", INIT, OUTSIDE).facts.result.items
    assert own.storage and bool(own.storage & result.storage) is is_shared


def test_the_memory_of_an_input_and_of_a_buffer_goes_by_its_name():
    row, entry = Analysed("return x[0], self.total[:1]", INIT, OUTSIDE).facts.result.items
    assert "x" in row.storage and "self.total" in entry.storage
