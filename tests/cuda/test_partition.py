"""The backend's choice of what runs on a GPU, on tensors that only claim to be there."""

import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from qcompile import api
from qcompile.dynamo.partition import Partition
from qcompile.targets import find_target


def test_cuda_ops_are_compiled_and_cpu_ops_beside_them_are_not():
    def model(x, on_host):
        return torch.neg(x).flip(0), torch.abs(on_host)

    with FakeTensorMode():
        partition = Partition(make_fx(model)(torch.empty(4, 3, device="cuda"), torch.empty(2)))
    assert partition.is_on_gpu and not partition.problems
    parts = []

    def compile_part(captured, _):
        parts.append(api.compile_captured(captured, find_target("cuda-sim")))
        return lambda *inputs: parts[-1](*inputs)

    joined, inputs = partition.joined(compile_part), (torch.randn(4, 3), torch.randn(2))
    torch.testing.assert_close(joined(*inputs), model(*inputs))
    assert len(parts) == 1 and torch.ops.aten.abs.default in {x.target for x in joined.graph.nodes}
