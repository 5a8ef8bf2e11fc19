"""The backend and validation for a GPU, on tensors that only claim to be there."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import qcompile
from qcompile import api
from qcompile.dynamo.partition import Partition
from qcompile.targets import find_target
from qcompile.validation.comparison import Comparison

aten = torch.ops.aten


def test_cuda_ops_are_compiled_and_cpu_ops_beside_them_are_not():
    def model(x, on_host):
        return torch.neg(x).flip(0), torch.abs(on_host)

    with FakeTensorMode():
        partition = Partition(make_fx(model)(torch.empty(4, 3, device="cuda"), torch.empty(2)))
    assert partition.is_on_gpu and not partition.problems
    parts = []

    def compile_part(captured, _):
        parts.append(api.compile_captured(captured, [find_target("cuda-sim")]))
        return lambda *inputs: parts[-1](*inputs)

    joined, inputs = partition.joined(compile_part), (torch.randn(4, 3), torch.randn(2))
    torch.testing.assert_close(joined(*inputs), model(*inputs))
    assert len(parts) == 1 and torch.ops.aten.abs.default in {x.target for x in joined.graph.nodes}


def partition_of(model, *inputs):
    with FakeTensorMode():
        fakes = [torch.empty(x.shape, dtype=x.dtype, device="cuda") for x in inputs]
        return Partition(make_fx(model)(*fakes))


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "columns"), [(3, 7), (7, 3)])
def test_each_attention_op_aligns_its_causal_mask_as_pytorch_does(rows, columns):
    """Flash attention's ends at the last key, and a row that sees no key gives zeros."""

    def model(query, key, value, bias):
        heads = query, key, value
        return (
            aten._scaled_dot_product_flash_attention(*heads, 0.0, True, scale=0.3)[0],
            aten._scaled_dot_product_efficient_attention(*heads, bias, False, 0.0, True)[0],
            aten._scaled_dot_product_cudnn_attention(*heads, None, False, 0.0, True)[0],
        )

    shapes = (rows, 8), (columns, 8), (columns, 8), (rows, columns)
    *heads, bias = inputs = [torch.randn(1, 2, *shape) for shape in shapes]
    partition, seen = partition_of(model, *inputs), torch.ones(rows, columns, dtype=torch.bool)
    assert not partition.problems

    def compile_part(captured, _):
        compiled = api.compile_captured(captured, [find_target("cuda-sim")])
        return lambda *given: compiled(*given)

    sdpa = torch.nn.functional.scaled_dot_product_attention
    expected = (
        sdpa(*heads, seen.tril(columns - rows), scale=0.3),
        sdpa(*heads, bias.masked_fill(~seen.tril(), -torch.inf)),
        sdpa(*heads, seen.tril()),
    )
    torch.testing.assert_close(partition.joined(compile_part)(*inputs), expected)


@pytest.mark.parametrize(
    ("name", "model"),
    [
        (
            "_efficient_attention_forward",
            lambda x: aten._efficient_attention_forward(x, x, x, *[None] * 5, 0.0, 2)[0],
        ),
        (
            "_flash_attention_forward",
            lambda x: aten._flash_attention_forward(x, x, x, None, None, 4, 4, 0.0, True, False)[0],
        ),
        (
            "_scaled_dot_product_flash_attention",
            lambda x: aten._scaled_dot_product_flash_attention(x, x, x)[1],
        ),
    ],
)
def test_other_attention_ops_and_their_sums_are_left_to_eager(name, model):
    joined = partition_of(model, torch.empty(1, 4, 4, 8)).joined(lambda *_: print)
    assert getattr(aten, name).default in {node.target for node in joined.graph.nodes}


@pytest.mark.slow
def test_validation_allows_for_a_gpus_division_by_a_scalar(monkeypatch):
    def on_a_gpu(x):
        return x * (1 / 7) if type(x) is torch.Tensor else x / 7  # the second is what is traced

    x = torch.randn(99)
    right, wrong = (qcompile.compile(f, (x,), "cuda-sim") for f in (on_a_gpu, lambda x: x / 7.0001))
    assert torch.equal(right(x), x / 7) and not qcompile.validate(right, on_a_gpu, (x,)).ok
    monkeypatch.setattr(Comparison, "_is_on_gpu", lambda _: True)
    assert qcompile.validate(right, on_a_gpu, (x,)).ok
    assert not qcompile.validate(wrong, on_a_gpu, (x,)).ok
