import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.export import Dim

import qcompile
from qcompile import api, cache
from qcompile.targets import find_target
from qcompile.testing import snapshots
from tests.support import c_runner
from tests.support.graphs import assert_same, codes, dq, q, schedule_of
from tests.support.onnx_graphs import as_written, model_of

TARGETS = pytest.mark.parametrize("target", ["cpu", "cuda-sim"])
YES, NO = torch.tensor(True), torch.tensor(False)
WEIGHTS = codes(300, 300, dtype=torch.int8)


def layer(x):
    return F.linear(dq(x, 1.0, 3), dq(WEIGHTS, 1.0, 0))


def both_ways(model, *inputs, **options):
    compiled = qcompile.compile(model, (YES, *inputs), **options)
    for choice in (YES, NO, YES):
        assert_same(compiled(choice, *inputs), model(choice, *inputs))
    return compiled


@pytest.mark.slow
@TARGETS
def test_each_branch_folds_and_the_two_share_their_weights(target):
    def model(choice, x):
        return torch.cond(choice, lambda x: layer(q(dq(x).flip(0))), lambda x: layer(x) * 2, (x,))

    compiled = both_ways(model, codes(20, 300), target=target)
    qcompile.testing.assert_kernels(compiled, {"mat_mul": 2})
    assert "else branch" in compiled.report.kernels[-1].schedule
    assert "float," not in schedule_of(compiled) and len(compiled.report.folded) == 1
    alone = qcompile.compile(layer, (codes(20, 300),), target)
    assert compiled.entry.program.weights.size < 1.1 * alone.entry.program.weights.size


def test_a_dequantized_operand_goes_in_as_codes():
    def model(choice, x):
        return torch.cond(choice, lambda x: q(x.flip(0)), lambda x: q(x.roll(1, 0)), (dq(x),))

    kernels = both_ways(model, codes(9, 64)).report.kernels
    assert not any("float" in kernel.result for kernel in kernels)


@TARGETS
def test_only_the_branch_that_is_taken_can_fail_and_a_failure_loses_no_state(target):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(4))

        def forward(self, choice, x, index):
            self.seen[1:2] += 1
            return torch.cond(choice, lambda x, i: x[i], lambda x, i: x[:2] * 2, (x, index))

    model, x, bad = Model(), torch.arange(5.0), torch.tensor([1, 5])
    compiled = qcompile.compile(model, (YES, x, bad * 0), target)
    assert compiled(NO, x, bad).tolist() == [0, 2]
    with pytest.raises(IndexError, match="index 5 is out of range"):
        compiled(YES, x, bad)
    assert model.seen.tolist() == [0, 1, 0, 0]
    assert compiled(YES, x, bad - 1).tolist() == [0, 4]


@pytest.mark.slow
@TARGETS
def test_sizes_that_depend_on_the_branch_and_on_data(target):
    def model(choice, x):
        return torch.cond(choice, lambda x: x[x > 0], lambda x: x.flatten()[1:] * 2, (x,)) + 1

    both_ways(model, torch.randn(4, 9), target=target)


def test_a_choice_by_size():
    def model(x):
        return torch.cond(x.shape[0] > 3, lambda x: x + 1, lambda x: x * 2, (x,))

    compiled = qcompile.compile(model, (torch.randn(4, 2),), dynamic_shapes=({0: Dim.DYNAMIC},))
    for x in (torch.randn(3, 2), torch.randn(9, 2)):
        assert_same(compiled(x), model(x))


def test_the_branches_share_their_scratch_memory():
    def two_steps(x):
        return (x @ x.t()) @ x

    x = torch.randint(-2, 3, (64, 64)).float()
    compiled = both_ways(lambda c, x: torch.cond(c, two_steps, lambda x: two_steps(x) + 1, (x,)), x)
    assert compiled.report.arena_bytes <= qcompile.compile(two_steps, (x,)).report.arena_bytes + 64


@st.composite
def bodies(draw, names, prefix, depth):
    """ONNX nodes over these vectors, with branches in them, and two names to return."""
    names, lines = list(names), []
    for step in range(draw(st.integers(1, 3))):
        a, b = (draw(st.sampled_from(names)) for _ in range(2))
        new, kind = (
            f"{prefix}{step}",
            draw(st.sampled_from(["Add", "Sub", "Max", *["If"] * 3 * bool(depth)])),
        )
        if kind == "If":
            arms = []
            for side in ("then", "else"):
                body, outputs = draw(bodies(names, new + side, depth - 1))
                arms.append(f"{side}_branch = g () => ({outputs}) {{ {body} }}")
            lines.append(f"{new}s = ReduceMax<keepdims=0>({a}) {new}c = Greater({new}s, limit)")
            lines.append(f"{new}, {new}b = If<{', '.join(arms)}>({new}c)")
            names.append(f"{new}b")
        else:
            lines.append(f"{new} = {kind}({a}, {b})")
        names.append(new)
    lines += (f"{prefix}out{at} = Identity({draw(st.sampled_from(names[::-1]))})" for at in (0, 1))
    return " ".join(lines), f"float[n] {prefix}out0, float[n] {prefix}out1"


@pytest.mark.slow
@TARGETS
@given(bodies(["x", "y"], "v", 2))
def test_nested_onnx_branches(target, body):
    model = model_of(
        f"(float[n] x, float[n] y) => (float[n] z) {{ {body[0]} z = Sub(vout0, vout1) }}",
        limit=np.float32(1),
    )
    compiled, random = qcompile.compile(model, target=target), np.random.default_rng(0)
    for length in (1, 1, 2, 3, 3, 70):
        x, y = random.standard_normal((2, length), np.float32)
        assert np.array_equal(compiled(x, y), as_written(model, x, y))


@TARGETS
def test_the_sizes_that_a_branch_needs_are_checked_only_if_it_runs(target):
    model = model_of(
        """(bool c, float[n] x) => (float[a, b] y) { y = If(c) <
            then_branch = g () => (float[2, 3] p) { p = Reshape(x, shape) },
            else_branch = g () => (float[1, n] r) { r = Unsqueeze(x, axes) }> }""",
        shape=np.int64([2, 3]),
        axes=np.int64([0]),
    )
    compiled, x = qcompile.compile(model, target=target), np.arange(6, dtype=np.float32)
    assert compiled(np.True_, x).tolist() == [[0, 1, 2], [3, 4, 5]]
    assert compiled(np.False_, x[:2]).tolist() == [[0, 1]]
    with pytest.raises(qcompile.InputError, match="6"):
        compiled(np.True_, x[:2])


def test_what_a_branch_cannot_do_is_named():
    def model(choice, x):
        return torch.cond(choice, lambda x: torch.special.bessel_j0(x), lambda x: x + 1, (x,))

    with pytest.raises(qcompile.UnsupportedError, match="bessel_j0"):
        qcompile.compile(model, (YES, torch.ones(3)))
    with pytest.warns(UserWarning, match="bessel_j0"):
        result = torch.compile(model, backend="qcompile")(YES, torch.ones(3))
    assert_same(result, torch.special.bessel_j0(torch.ones(3)))


def test_the_backend_packs_the_weights_of_a_branch(monkeypatch):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("w", WEIGHTS.clone())

        def forward(self, choice, x):
            return torch.cond(
                choice, lambda x: F.linear(dq(x, 1.0, 3), dq(self.w, 1.0, 0)), dq, (x,)
            )

    built, real = [], api.model_of
    monkeypatch.setattr(api, "model_of", lambda *x: built.append(real(*x)) or built[-1])
    fast, x = torch.compile(Model(), backend="qcompile", options={"strict": True}), codes(4, 300)
    assert_same([fast(YES, x), fast(NO, x)], [layer(x), dq(x)])
    (program,) = (model.entry.program for model in built)
    assert sum(x.nbytes for x in (program.weights, *program.shared)) >= WEIGHTS.numel()


def test_an_artifact_with_a_branch_runs_from_c():
    x = torch.randn(5)
    compiled = both_ways(lambda c, x: torch.cond(c, lambda x: x + 1, torch.neg, (x,)), x)
    for choice, expected in ((YES, x + 1), (NO, -x)):
        assert torch.equal(c_runner.run(compiled, choice, x), expected)


def test_different_branches_have_different_keys_and_snapshots():
    def model(op):
        return model_of(
            """(bool c, float[3] x) => (float[3] y) { y = If(c) <
                then_branch = g () => (float[3] p) { p = Add(x, k) },
                else_branch = g () => (float[3] r) { r = Neg(x) }> }""",
            k=np.float32(op),
        )

    keys = [cache.key_of(api.capture(model(k), None), find_target("cpu")) for k in (1, 2, 1)]
    assert keys[0] == keys[2] != keys[1]
    assert "add(%input0, float32(2.0))" in snapshots.snapshot_text(qcompile.compile(model(2)))


@pytest.mark.slow
def test_validation_looks_inside_the_branch_that_is_taken():
    def source(scale):
        def model(choice, x):
            return torch.cond(choice, lambda x: q(layer(x).sin(), scale), lambda x: x + 1, (x,))

        return model

    inputs = YES, codes(4, 300)
    compiled = qcompile.compile(source(0.01), inputs)
    right = qcompile.validate(compiled, source(0.01), inputs)
    assert right.ok and [layer.op for layer in right.layers] == ["linear", "sin"]
    assert "quantize_per_tensor" in qcompile.validate(compiled, source(0.02), inputs).differences[0]
