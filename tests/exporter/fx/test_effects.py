"""Every mutation is reproduced or refused."""

import pytest
import torch
from torch.nn.utils import prune

import qcompile
from tests.support.graphs import assert_same
from tests.support.op_samples import assert_keeps_tolerance

X = torch.arange(4.0).view(2, 2)


class Model(torch.nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.total, self.other = step, torch.zeros(2, 2), torch.ones(2, 2)
        self.register_buffer("kept", torch.ones(2, 2))
        self.count, self.first, self.lazy, self.seen, self.table = (
            0,
            True,
            None,
            [],
            {"a": torch.ones(2, 2)},
        )

    def forward(self, x):
        return self.step(self, x)


def accumulate(self, x):
    self.total = self.total + x
    return self.total * 1


def delay(self, x):
    earlier, self.kept = self.kept, x + self.kept
    return earlier


def swap(self, x):
    self.total, self.other = self.other, self.total + x
    return self.total - self.other


def in_a_dict(self, x):
    self.table["a"] = self.table["a"] * 2
    return x + self.table["a"]


def cache(self, x):
    if self.lazy is None:
        self.lazy = torch.arange(2.0)
    return x + self.lazy


def count(self, x):
    self.count += 1
    return x * (self.count > 9)


def first_call(self, x):
    first, self.first = self.first, False
    return x * first


def remember(self, x):
    self.lazy = x * 2
    return x


def append(self, x):
    self.seen.append(x)
    return torch.cat(self.seen)


def grow(self, x):
    self.total = torch.cat([self.total, x])
    return x


def assign_data(self, x):
    self.kept.data = x * 2
    return x


@pytest.mark.parametrize("step", [accumulate, delay, swap, in_a_dict, cache])
def test_what_is_reproduced(step):
    model, eager = Model(step), Model(step)
    compiled = qcompile.compile(model, (X,))
    assert qcompile.validate(compiled, model, (X,)).ok
    for _ in range(3):
        assert_same(compiled(X), eager(X))
        assert_same(*([x.total, x.other, x.kept, x.table] for x in (model, eager)))


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (count, "changes 'count'"),
        (first_call, "changes 'first'"),
        (remember, "changes 'lazy'"),
        (append, "changes 'seen'"),
        (grow, "changes 'total'"),
        (assign_data, r"\.data"),
        (lambda self, x: x.t_() + 1, "strides"),
        (lambda self, x: x.unsqueeze_(0) + 1, "strides"),
        (lambda self, x: self.kept.unsqueeze_(0) + x, "strides"),
    ],
)
def test_what_is_refused_leaves_the_model_as_it_was(step, cause):
    model, fresh = Model(step), Model(step)
    with pytest.raises(qcompile.UnsupportedError, match=cause):
        qcompile.compile(model, (X,))
    assert_same(*([x.total, x.kept, x.count, x.first, x.lazy, x.seen] for x in (model, fresh)))


def test_closures_hooks_and_the_containers_of_inputs():
    total, features, layer = torch.zeros(2, 2), {}, torch.nn.Linear(2, 2)

    def running(x):
        nonlocal total
        total = total + x
        return total + 0

    compiled = qcompile.compile(running, (X,))
    assert_same([compiled(X), compiled(X), total], [X, X * 2, X * 2])
    layer.register_forward_hook(lambda _, __, result: features.update(last=result))
    with pytest.raises(qcompile.UnsupportedError, match="features"):
        qcompile.compile(layer, (X,))
    with pytest.raises(qcompile.UnsupportedError, match="part of an input"):
        qcompile.compile(lambda parts: parts.pop() + 1, ([X, X],))
    assert not features


def test_a_weight_that_is_recomputed_at_each_call_is_no_state():
    layer = prune.l1_unstructured(torch.nn.Linear(2, 2), "weight", 0.5)
    assert_keeps_tolerance(qcompile.compile(layer, (X,))(X), layer(X).detach())
