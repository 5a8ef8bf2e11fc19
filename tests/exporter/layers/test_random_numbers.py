import numpy as np
import pytest
import torch

import qcompile
from tests.support.onnx_graphs import model_of

COUNT = 20_000
WEIGHTS = torch.tensor([1.0, 0.0, 3.0, 4.0])


def draws(x):
    return {
        "rand": (torch.rand_like(x), 0.5, 12**-0.5),
        "randn": (torch.randn(COUNT), 0, 1),
        "uniform": (x.clone().uniform_(2, 8), 5, 3**0.5),
        "normal": (torch.normal(x + 3, 2.0), 3, 2),
        "normal_": (x.clone().normal_(-1, 0.5), -1, 0.5),
        "exponential": (x.clone().exponential_(4), 0.25, 0.25),
        "bernoulli": (torch.bernoulli(x + 0.2), 0.2, 0.4),
        "bernoulli_": (x.clone().bernoulli_(0.9), 0.9, 0.3),
        "randint": (torch.randint(-2, 3, (COUNT,)), 0, 2**0.5),
        "with replacement": (torch.multinomial(WEIGHTS, COUNT, True), 2.25, 0.9375**0.5),
        "without": (torch.multinomial(WEIGHTS + x[:, None], 2)[:, 0], 2.25, 0.9375**0.5),
    }


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "cuda-sim"])
def test_each_distribution_has_its_moments_and_no_two_are_correlated(target):
    x = torch.zeros(COUNT)
    drawn = qcompile.compile(lambda x: [each[0] for each in draws(x).values()], (x,), target)(x)
    for ours, (name, (theirs, mean, deviation)) in zip(drawn, draws(x).items(), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), name
        assert abs(ours.double().mean() - mean) < 5 * deviation / COUNT**0.5, name
        assert abs(ours.double().std() / deviation - 1) < 0.05, name
    shifted = torch.stack([*drawn, drawn[0].roll(1), drawn[1].roll(1)]).double()
    assert (torch.corrcoef(shifted) - torch.eye(len(shifted))).abs().max() < 5 / COUNT**0.5


def test_manual_seed_repeats_a_call_also_after_loading(tmp_path):
    def model(x):
        return x + torch.randperm(50)

    x = torch.zeros(50)
    compiled = qcompile.compile(model, (x,))
    compiled.save(tmp_path / "m.qcm")
    torch.manual_seed(3)
    first, second = compiled(x), compiled(x)
    assert not first.equal(second) and first.sort().values.tolist() == list(range(50))
    torch.manual_seed(3)
    assert qcompile.load(tmp_path / "m.qcm")(x).equal(first)
    assert qcompile.validate(compiled, model, (x,)).ok


def test_weights_that_are_no_distribution_are_refused():
    compiled = qcompile.compile(lambda x: torch.multinomial(x, 1), (WEIGHTS,))
    for bad in (-WEIGHTS, WEIGHTS * 0, WEIGHTS / 0):
        with pytest.raises(qcompile.InputError, match="weights"):
            compiled(bad)


def test_random_ops_stay_in_eager_under_the_backend():
    def model(x):
        return x * 2 + torch.randn_like(x)

    with pytest.warns(UserWarning, match="randn_like"):
        torch.manual_seed(1)
        result = torch.compile(model, backend="qcompile")(WEIGHTS)
    torch.manual_seed(1)
    assert result.equal(model(WEIGHTS))


def test_an_onnx_seed_gives_every_model_the_same_series(tmp_path):
    model = model_of(
        """(float[n] x, float[1, 3] logits) => (float[n] a, float[n] b, int32[1, 4000] c) {
            a = RandomNormalLike<seed=5.0, mean=2.0>(x)  b = RandomUniformLike<high=3.0>(x)
            c = Multinomial<sample_size=4000>(logits) }"""
    )
    inputs = np.zeros(COUNT, np.float32), np.log(np.float32([[1, 2, 7]]))
    compiled = qcompile.compile(model)
    compiled.save(tmp_path / "m.qcm")
    first, second, other = (
        compiled(*inputs),
        compiled(*inputs),
        qcompile.load(tmp_path / "m.qcm")(*inputs),
    )
    assert np.array_equal(first[0], other[0]) and not np.array_equal(first[0], second[0])
    assert not np.array_equal(first[1], other[1])
    assert abs(first[0].mean() - 2) < 0.04 and abs(first[1].mean() - 1.5) < 0.04
    assert np.abs(np.bincount(first[2][0]) / 4000 - [0.1, 0.2, 0.7]).max() < 0.04


def test_each_step_of_a_loop_draws_anew():
    model = model_of(
        """(int64 most, bool go) => (float[n, 4] all) { all = Loop(most, go) <body = b
            (int64 i, bool c) => (bool d, float[4] row)
            { d = Identity(c)  row = RandomUniform<shape=[4]>() }> }"""
    )
    assert len(np.unique(qcompile.compile(model)(np.array(6), np.True_))) == 24


def test_a_pytorch_model_with_no_inputs_gives_tensors():
    assert isinstance(qcompile.compile(lambda: torch.rand(3), ())(), torch.Tensor)
