"""Every op, with its type rule and its NumPy evaluator."""

from qcompile.ir.ops.attention import Attention, FromSource, History, IsLong, PagedAttention
from qcompile.ir.ops.contraction import Contraction, Convolution, MatMul
from qcompile.ir.ops.control import Control, Experts, If, Loop, Result
from qcompile.ir.ops.elementwise import (
    Bitcast,
    Cast,
    CheckIndex,
    CheckValue,
    Elementwise,
    Math,
    Where,
)
from qcompile.ir.ops.movement import (
    AxisMove,
    Broadcast,
    CombiningScatter,
    Concat,
    ConcatInTurn,
    Gather,
    LastWriter,
    Move,
    Pad,
    Permute,
    Positions,
    Reindex,
    Repeat,
    Reshape,
    Roll,
    Scatter,
    Slice,
    Tile,
    Write,
)
from qcompile.ir.ops.quantization import (
    DecodeWeights,
    Dequantize,
    Lookup,
    Quantize,
    Rescale,
    RoundInBlocks,
    Rounding,
)
from qcompile.ir.ops.recurrence import Recent, Scan, SharedScan
from qcompile.ir.ops.reduction import Reduce, Running, SumSegments
from qcompile.ir.ops.selection import Bisect, TopK
from qcompile.ir.ops.sources import Constant, Input, Iota, Size
from qcompile.ir.ops.unpacking import Bits, Unpack
