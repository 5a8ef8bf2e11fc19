"""The command line makes up inputs that decoders accept, whose sizes depend on each other."""

import onnx
import pytest

from qcompile.cli import main
from tests.support.onnx_graphs import model_of

GROUPED = """sum = ReduceSum<keepdims=0>(mask, axes)  less = Sub(sum, one)  last = Cast<to=6>(less)
    shape = Shape(mask)  size = Gather(shape, one)  total = Cast<to=6>(size)
    y, k, v = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=2>
        (x, x, x, past, past, last, total)"""
JOINED = """seen = Cast<to=6>(mask)
    y, k, v = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>
        (x, x, x, , seen, , past, past)"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("nodes", "options"), [(GROUPED, ["--dim", "new=200"]), (JOINED, [])], ids=["grouped", "joined"]
)
def test_a_decoder_is_validated_without_inputs(nodes, options, tmp_path, capsys):
    model = model_of(
        f"""(float[b, new, 32] x, float[b, 2, old, kv_cache_dim] past, int64[b, both] mask)
        => (float[b, new, 32] y, float[b, 2, both, kv_cache_dim] k) {{ {nodes} }}""",
        axes=[1],
        one=1,
    )
    onnx.save(model, path := tmp_path / "model.onnx")
    assert main(["validate", str(path), *options]) == 0, capsys.readouterr()
