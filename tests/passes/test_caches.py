"""Key/value caches: writes in place, shared heads and beam reorders."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.export import Dim
from torch.utils._pytree import tree_map

import qcompile
from examples.beam_cache import BeamCache, step_inputs
from qcompile import api
from tests.support.graphs import assert_same, codes, schedule_of


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5 * float(expected.abs().max()))


@pytest.mark.slow
@pytest.mark.parametrize("way", ["compile", "backend", "loaded"])
def test_a_step_neither_copies_nor_expands_the_cache(way, monkeypatch, tmp_path):
    cache, twin, built, build = BeamCache(), BeamCache(), [], api.build
    monkeypatch.setattr(api, "build", lambda *args: built.append(build(*args)) or built[-1])
    if way == "backend":
        step = torch.compile(cache, backend="qcompile", options={"strict": True})
    else:
        step = qcompile.compile(cache, step_inputs(0))
    if way == "loaded":
        step.save(tmp_path / "step.qcm")
        step = qcompile.load(tmp_path / "step.qcm")
    for inputs in map(step_inputs, (0, 1, 2, 255, 2)):
        close(step(*inputs), twin(*inputs))
    if way != "loaded":
        assert_same(cache.state_dict(), twin.state_dict())
        assert cache.keys._version >= 5
    ((program, report),) = built
    assert len(program.layout.in_place) == 4 and report.arena_bytes < cache.keys.numel() * 0.6
    (reader,) = [kernel for kernel in report.kernels if "attention" in kernel.name]
    assert "dequantize" in reader.name and reader.schedule == "attention in splits of keys"


def test_a_failed_step_writes_nothing():
    cache = BeamCache()
    step, before = qcompile.compile(cache, step_inputs(0)), copy.deepcopy(cache.state_dict())
    with pytest.raises(IndexError):
        step(*step_inputs(256))
    assert_same(cache.state_dict(), before)


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [((4, 2, 4099), 0, torch.int8), ((3, 7, 17), 1, torch.float32), ((300, 70), 0, torch.int16)],
)
def test_a_reorder_moves_rows_in_place(shape, axis, dtype):
    def model(cache, parents):
        before = cache.sum(axis)
        cache.copy_(cache[(slice(None),) * axis + (parents,)])
        return before, cache + 1

    rows, widths = shape[axis], {len(shape) - 1: Dim.AUTO}
    example = torch.zeros(shape, dtype=dtype), torch.arange(rows)
    compiled = qcompile.compile(model, example, dynamic_shapes=(widths, None))
    assert "changed rows, in place" in schedule_of(compiled)
    orders = torch.arange(rows), torch.randperm(rows), *torch.randint(-rows, rows, (4, rows))
    for parents, width in zip(orders, (shape[-1], 64, 2, 9000, shape[-1], 65), strict=True):
        twin = (cache := torch.randint(100, (*shape[:-1], width)).to(dtype)).clone()
        assert_same((*compiled(cache, parents), cache), (*model(twin, parents), twin))
    parents[-1] = rows
    with pytest.raises(IndexError):
        compiled(cache, parents)
    assert_same(cache, twin)


@pytest.mark.parametrize("convert", [torch.clone, lambda x: x.numpy().copy()])
def test_a_model_that_returns_constants_skips_the_checks_too(convert):
    def nothing(x):
        x[0] += 1

    def mixed(x):
        x.mul_(2)
        return None, x + 1, {"a": "text", "b": x - 1}

    for model in nothing, mixed:
        compiled = qcompile.compile(model, (twin := torch.arange(3.0),))
        x = convert(twin)
        for _ in range(3):
            assert tree_map(listed, compiled(x)) == tree_map(listed, model(twin))
        assert compiled._shortcuts and x.tolist() == twin.tolist()


def listed(leaf):
    return leaf.tolist() if hasattr(leaf, "tolist") else leaf


def test_a_hundred_reorders_change_no_bit():
    cache = BeamCache(length=37)
    cache.keys.copy_(codes(*cache.keys.shape, dtype=torch.int8)), cache.key_scales.uniform_()
    before, order = copy.deepcopy(cache.state_dict()), torch.arange(4)
    reorder = qcompile.compile(cache.reorder, (order,))
    for _ in range(100):
        reorder(parents := torch.randperm(4))
        order = order[parents]
    assert_same(dict(cache.state_dict()), {name: x[order] for name, x in before.items()})


def _read_before(x, v, i):
    old = x * 2
    x[:, i] = v[:, :2]
    return old + x


def _two_layers(x, v, i):
    x[0, i] = v[0, :2]
    first = x.sum(1)
    x[1, i] = first[:2] + 1
    return first, x.amax(1)


def _swap(x, v, i):
    old = x.clone()
    x[:, 0], x[:, 1] = old[:, 1], old[:, 0]
    return old


def _checked_later(x, v, i):
    x[0, 0] = v[0, 0]
    return v[x[0, 0, :2].long() % 3]


WRITES = {
    "slice": (lambda x, v, i: x[:, 2:5].copy_(v).sum(), True),
    "symbolic slice": (lambda x, v, i: x[:, i.shape[0] : i.shape[0] + 3].copy_(v) + 1, True),
    "through a transpose": (
        lambda x, v, i: x.transpose(0, 1).index_copy_(0, i, v[:, :2].transpose(0, 1)),
        True,
    ),
    "accumulating": (lambda x, v, i: x.index_add_(1, i * 0, v[:, :2]), True),
    "from itself": (lambda x, v, i: x[:, 1:4].add_(x[:, :3].clone()), True),
    "read before": (_read_before, True),
    "two layers": (_two_layers, True),
    "swap": (_swap, True),
    "whole": (lambda x, v, i: x.mul_(2), False),
    "not kept": (lambda x, v, i: x.copy_(x.index_copy(1, i, v[:, :2]).flip(0)), False),
    "checked later": (_checked_later, False),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WRITES)
def test_writes_to_an_input(name):
    model, is_in_place = WRITES[name]
    x, rest = codes(3, 6, 40).float(), (codes(3, 3, 40).float(), torch.tensor([4, 1]))
    shapes = (None, None, {0: Dim.AUTO}) if "symbolic" in name else None
    compiled = qcompile.compile(model, (x, *rest), dynamic_shapes=shapes)
    assert bool(compiled.entry.program.layout.in_place) == is_in_place
    strided = x.permute(2, 0, 1).contiguous().permute(1, 2, 0)
    for run, ours in (
        (compiled, x.clone()),
        (compiled, strided),
        (torch.compile(model, backend="qcompile"), x.clone()),
    ):
        theirs = x.clone()
        for _ in range(3):
            assert_same((run(ours, *rest), ours), (model(theirs, *rest), theirs))


def test_an_input_may_not_overlap_a_written_one_on_any_call():
    x = torch.zeros(4, 8)
    compiled = qcompile.compile(lambda x, v: x[1].copy_(v).sum(), (x, torch.ones(8)))
    compiled(x, torch.ones(8))
    with pytest.raises(qcompile.InputError, match="share its memory"):
        compiled(x, x[2])


@pytest.mark.slow
@settings(max_examples=10)
@given(
    group=st.sampled_from([1, 2, 3, 7]),
    queries=st.sampled_from([1, 1, 20]),
    width=st.sampled_from([8, 20, 64, 160]),
    per_head=st.booleans(),
    expands=st.booleans(),
)
def test_attention_over_codes_of_any_length(group, queries, width, per_head, expands):
    def attend(query, kv, scales):
        real = kv.float() * scales
        real = (
            real[:, :, :, None].expand(-1, -1, -1, group, -1, -1).flatten(2, 3)
            if expands
            else real.repeat_interleave(group, 2)
        )
        return F.scaled_dot_product_attention(query, real[0], real[1])

    def inputs(length):
        scales = torch.rand(2, 2, 3, 1 if per_head else length, 1) / 99
        return (
            torch.randn(2, 3 * group, queries, width),
            codes(2, 2, 3, length, width, dtype=torch.int8),
            scales,
        )

    compiled = qcompile.compile(
        attend,
        inputs(50),
        dynamic_shapes=(None, {3: Dim.AUTO}, None if per_head else {3: Dim.AUTO}),
    )
    (reader,) = [kernel for kernel in compiled.report.kernels if "attention" in kernel.name]
    assert "dequantize" in reader.name and (queries > 1 or "splits" in reader.schedule)
    for each in map(inputs, (2, 9, 50, 200)):
        close(compiled(*each), attend(*each))
