"""The small helpers of `runtime/core`. The rules' examples trace them in the code that calls them."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn

from rewriter import runtime as rt

X = torch.tensor([[4.0, 9.0], [1.0, 16.0]])


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def exported(function, **options):
    return torch.export.export(Calls(function), (X,), **options).module()


def root_if_positive(x):
    return rt.tensor_where(x.min() > 0, torch.sqrt, torch.neg, (x,))


def test_tensor_where_runs_one_arm_in_eager_mode():
    assert rt.tensor_where(torch.tensor(True), lambda x: x, lambda x: 1 / 0, (X,)) is X


def test_tensor_where_sends_no_nan_back_from_the_arm_not_taken():
    graph, x = torch.compile(root_if_positive, fullgraph=True, backend="eager"), (-X).requires_grad_()
    graph(x).sum().backward()
    assert torch.equal(x.grad, -torch.ones(2, 2))


def test_tensor_where_chooses_each_result_of_a_tuple():
    def choose(x):
        return rt.tensor_where(x.sum() > 0, lambda: (x + 1, x > 4), lambda: (x - 1, x < -4))

    graph = exported(choose)
    torch.testing.assert_close([graph(X), graph(-X)], [(X + 1, X > 4), (-X - 1, X > 4)])


@pytest.mark.parametrize(("other", "message"), [(torch.Tensor.long, "2-d torch.int64"), (torch.sum, "0-d")])
def test_tensor_where_neither_promotes_nor_broadcasts(other, message):
    with pytest.raises(rt.Untraceable, match=message):
        exported(lambda x: rt.tensor_where(x.sum() > 0, torch.neg, other, (x,)))


def test_the_tests_for_a_tracer():
    def answers():
        return [rt.is_tracing(), not rt.is_eager(), rt.is_exporting(), rt.captures_sizes(), rt.under_jax()]

    assert answers() == [False] * 5
    assert exported(lambda x: torch.tensor(answers()))(X).tolist() == [True, True, True, True, False]


def test_tests_on_sizes_are_plain_python_in_eager_mode():
    assert rt.size_and(0, lambda: 1 / 0) == 0 and rt.size_and(2, lambda: 3) == 3
    assert rt.size_or(2, lambda: 1 / 0) == 2 and rt.size_or(0, lambda: 3) == 3
    assert rt.size_not(0) is True and rt.same_sizes(X.shape, (2, 2)) and not rt.same_sizes(X.shape, (2,))
    assert rt.comparable_size(3) == 3 and rt.any_length(X) is X
    assert rt.by_size(False, torch.neg, lambda x: x, (X,)) is X
    assert rt.capacity_for(5, lambda: 8) == 8 and rt.initial_capacity(2, 5) == 2
    assert len(list(rt.size_steps(iter([True, True, False]).__next__))) == 2


def test_a_branch_on_a_size_exports_for_both_answers():
    def scaled(x):
        rows = rt.comparable_size(x.shape[0])
        return rt.by_size(rt.size_and(rows > 2, lambda: rt.size_not(rows > 4)), torch.neg, torch.sqrt, (x,))

    graph = exported(scaled, dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    assert [graph(torch.full((rows, 2), 4.0))[0, 0].item() for rows in (2, 3, 4, 5)] == [2, -4, -4, 2]


def test_a_pinned_buffer_keeps_its_dtype_and_stays_out_of_checkpoints():
    module = nn.Linear(2, 2)
    module.rates = torch.tensor([1.001])
    rt.pin_buffers(module, "rates")
    for other in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        other.bfloat16()
        assert other.weight.dtype == torch.bfloat16 and torch.equal(other.get_buffer("rates"), module.rates)
        assert list(other.state_dict()) == ["weight", "bias"]
    assert module.weight.dtype == torch.float32


def test_unalias_makes_two_objects_that_share_their_memory():
    module = nn.Module()
    module.current = module.original = X
    rt.unalias(module, "current")
    assert module.current is not module.original and module.current.data_ptr() == X.data_ptr()


def test_set_data_writes_in_eager_mode_and_refuses_another_shape_while_tracing():
    weight = nn.Parameter(torch.zeros(2))
    rt.set_data(weight, X)
    assert torch.equal(weight, X) and not rt.underlying_data(weight).requires_grad
    with pytest.raises(rt.Untraceable, match="changes the shape"):
        exported(lambda x: rt.set_data(x * 2, x[0]))


def test_a_cached_property_is_stored_only_in_eager_mode():
    class Owner:
        @functools.cached_property
        def scale(self):
            return 3

    owner = Owner()
    assert torch.equal(exported(lambda x: x * rt.read_cached_property(owner, "scale"))(X), X * 3)
    assert vars(owner) == {}
    assert rt.read_cached_property(owner, "scale") == 3 and vars(owner) == {"scale": 3}


def test_every_index_is_nonzero_of_ones():
    torch.testing.assert_close(rt.every_index(torch.zeros(2, 3)), torch.ones(2, 3).nonzero(as_tuple=True))


def test_where_rows_takes_one_condition_for_each_row():
    assert rt.where_rows(torch.tensor([True, False]), X, 0).tolist() == [[4, 9], [0, 0]]


def test_lazy_pieces_are_the_real_ones_in_eager_mode():
    torch.testing.assert_close(rt.lazy_list(X), [X[0], X[1]])
    torch.testing.assert_close(rt.lazy_split(X, torch.tensor([0, 2])), (X[:0], X))
