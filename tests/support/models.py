"""Small networks, and the quantizers that users run on them."""

import copy

import torch
import transformers
from torch import nn
from torchao.quantization.pt2e import quantize_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86


class Mobile(nn.Module):
    """Strided, depthwise and pointwise convolutions, a gate, a residual and a concat."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 24, 3, 2, 1), nn.BatchNorm2d(24), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        )
        self.block = nn.Sequential(
            nn.Conv2d(24, 48, 1),
            nn.ReLU6(),
            nn.Conv2d(48, 48, 3, 1, 1, groups=48),
            nn.Hardswish(),
            nn.Conv2d(48, 24, 1),
        )
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(24, 24, 1), nn.Sigmoid())
        self.head = nn.Sequential(
            nn.Conv2d(48, 32, 3, padding=1),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(32, 10),
        )

    def forward(self, x):
        x = self.stem(x)
        y = x + self.block(x)
        return self.head(torch.cat([y * self.gate(y), x], 1))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        config = transformers.BertConfig(
            vocab_size=99,
            hidden_size=48,
            num_hidden_layers=2,
            num_attention_heads=3,
            intermediate_size=80,
        )
        self.bert = transformers.BertModel(config, add_pooling_layer=False)

    def forward(self, ids, mask):
        return self.bert(ids, mask)[0]


def tokens(batch, length):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[0, length // 2 + 1 :] = 0
    return torch.randint(0, 99, (batch, length)), mask


def pt2e(model, inputs, dynamic_shapes=None, quantizer=None, **options):
    quantizer = quantizer or x86.X86InductorQuantizer().set_global(
        x86.get_default_x86_inductor_quantization_config(**options)
    )
    is_qat = options.get("is_qat", False)
    exported = torch.export.export(
        copy.deepcopy(model).train(is_qat), inputs, dynamic_shapes=dynamic_shapes
    ).module()
    prepared = (quantize_pt2e.prepare_qat_pt2e if is_qat else quantize_pt2e.prepare_pt2e)(
        exported, quantizer
    )
    with torch.no_grad():
        prepared(*inputs)
    return quantize_pt2e.convert_pt2e(prepared)
