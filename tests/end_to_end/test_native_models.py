"""Small forms of torchvision's quantized networks and of a recommender, converted in eager mode."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization as ao
from torch.ao.nn import quantized as nnq
from torch.export import Dim

import qcompile
from tests.support.oracles import randn

pytestmark = pytest.mark.slow

# Seven-bit activations, at which eager's own engines cannot saturate.
QCONFIG = ao.QConfig(
    ao.MinMaxObserver.with_args(reduce_range=True), ao.default_per_channel_weight_observer
)


@pytest.fixture(autouse=True)
def _no_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def converted(model, *inputs):
    model.qconfig = QCONFIG
    prepared = ao.prepare(model.eval())
    prepared(*inputs)
    return ao.convert(prepared)


def unit(*sizes, **options):
    convolve = nn.Conv2d(*sizes, bias=False, **options)
    layers = nn.Sequential(convolve, nn.BatchNorm2d(convolve.out_channels), nn.ReLU())
    return ao.fuse_modules(layers.eval(), ["0", "1", "2"])


class Blocks(nn.Module):
    """One block each of ResNeXt, MobileNetV3, ShuffleNet and Inception."""

    def __init__(self):
        super().__init__()
        self.quant, self.dequant = ao.QuantStub(), ao.DeQuantStub()
        self.add, self.gate, self.halves, self.towers = (nnq.FloatFunctional() for _ in range(4))
        self.stem = nn.Sequential(unit(3, 16, 3, 2, 1), nn.MaxPool2d(3, 2, ceil_mode=True))
        self.grouped = unit(16, 16, 3, padding=1, groups=4)
        self.depthwise = nn.Sequential(nn.Conv2d(16, 16, 5, 1, 2, groups=16), nn.Hardswish())
        self.excite = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(16, 16, 1), nn.Hardsigmoid())
        self.branch, self.tower = unit(8, 8, 1), unit(16, 8, (1, 7), padding=(0, 3))
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(24, 10))

    def forward(self, x):
        x = self.stem(self.quant(x))
        x = self.depthwise(self.add.add_relu(x, self.grouped(x)))
        kept, changed = self.gate.mul(self.excite(x), x).chunk(2, 1)
        x = self.halves.cat([kept, self.branch(changed)], 1)
        x = x.unflatten(1, (2, 8)).transpose(1, 2).contiguous().flatten(1, 2)
        x = self.towers.cat([self.tower(x), F.avg_pool2d(x, 3, 1, 1)], 1)
        return self.dequant(self.head(x.mean([2, 3])))


def test_blocks_of_vision_networks():
    x = randn(1, 3, 24, 24)
    model = converted(Blocks(), x)
    compiled = qcompile.compile(model, (x,))
    assert not any("float" in kernel.schedule for kernel in compiled.report.kernels)
    validation = qcompile.validate(compiled, model, (x,))
    assert validation.ok, validation


class Recommender(nn.Module):
    """DLRM: dense features and bags of sparse ones meet in pairwise dot products."""

    def __init__(self):
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(50, 16, mode="sum") for _ in range(3))
        for bag in self.bags:
            bag.qconfig = ao.float_qparams_weight_only_qconfig
        self.bottom = ao.QuantWrapper(nn.Sequential(nn.Linear(13, 16), nn.ReLU()))
        self.top = ao.QuantWrapper(nn.Sequential(nn.Linear(22, 1), nn.Sigmoid()))

    def forward(self, dense, indices, offsets):
        x = self.bottom(dense)
        pooled = [bag(*given) for bag, *given in zip(self.bags, indices, offsets, strict=True)]
        features = torch.stack([x, *pooled], 1)
        rows, columns = torch.tril_indices(4, 4, -1)
        return self.top(torch.cat([x, (features @ features.mT)[:, rows, columns]], 1))


def test_a_recommender_with_any_batch_and_any_bags():
    def batch(size, count):
        starts = torch.arange(size) * count // size
        return randn(size, 13), torch.randint(50, (3, count)), starts.repeat(3, 1)

    size, inputs = Dim("batch"), batch(8, 30)
    model = converted(Recommender(), *inputs)
    shapes = {0: size}, {1: Dim("count")}, {1: size}
    compiled = qcompile.compile(model, inputs, dynamic_shapes=shapes)
    # Only the interaction is a float product.
    assert sum("float" in kernel.schedule for kernel in compiled.report.kernels) == 1
    validation = qcompile.validate(compiled, model, batch(5, 4))
    assert validation.ok, validation
