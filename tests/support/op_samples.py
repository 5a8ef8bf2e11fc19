"""Runs PyTorch's own op samples, as given or with extreme values, and compares with eager."""

import importlib
import random
import warnings

import torch
from hypothesis import settings
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import qcompile

# Importing PyTorch's samples loads its own Hypothesis profile, which is not seeded.
_PROFILE = settings.get_current_profile_name()
op_db = importlib.import_module("torch.testing._internal.common_methods_invocations").op_db
settings.load_profile(_PROFILE)

# Their values are undefined, or eager leaves the order of equal elements open.
_UNDEFINED = ("empty", "new_empty", "topk", "resize_", "jiterator")
# PyTorch's own kernels, or its kernel and its definition, disagree on these.
# Slices that hold NaN have no order in its `unique` and `mode`. Which results of a Fourier
# transform an infinity or a NaN spares depends on the algorithm.
_UNDEFINED_IF_NOT_FINITE = {
    "nan": ("margin_loss", "unique", "mode", "irfft", ".hfft"),
    "infinite": ("margin_loss", "attention", "fft", "fft2", "fftn"),
}
# Of equal elements, eager gives the position of any. `test_selection.py` checks positions.
_ANY_POSITION = ("mode", "kthvalue")
OPS = [op for op in op_db if not op.name.startswith(_UNDEFINED) and op.supported_dtypes("cpu")]
_NUMBERS = {op.full_name: at for at, op in enumerate(OPS)}
_NEIGHBOURS = 6  # that get the same kind of extreme value
DTYPES = [
    torch.float32,
    torch.float64,
    torch.bfloat16,
    torch.float16,
    torch.int64,
    torch.int8,
    torch.uint8,
    torch.bool,
]
TOLERANCES = {
    torch.float64: 1e-12,
    torch.float32: 1e-5,
    torch.float16: 2e-3,
    torch.bfloat16: 1.6e-2,
}


def _with_some(x, values):
    chosen = torch.tensor(values)[torch.randint(len(values), x.shape)].to(x.dtype)
    return torch.where(torch.rand(x.shape) < 0.25, chosen, x)


EXTREMES = {
    "plain": lambda x: x,
    "large": lambda x: x * 30,
    "offset": lambda x: x + 1e4,
    "tiny": lambda x: x * 1e-6,
    "nan": lambda x: _with_some(x, [torch.nan]),
    "infinite": lambda x: _with_some(x, [torch.inf, -torch.inf, 0.0]),
}


def assert_keeps_tolerance(actual, expected, precise=None, *, alike_if_not_finite=False):
    """Close to eager, or as close to the float64 result as eager's own rounding allows."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if not expected.is_floating_point():
        assert torch.equal(actual, expected), (actual, expected)
        return
    tolerance, actual, expected = TOLERANCES[expected.dtype], actual.double(), expected.double()

    def is_near(reference, slack):
        sizes = reference.abs().nan_to_num(0, 0, 0)
        allowed = (tolerance * (sizes + (sizes.max() if sizes.numel() else 0))).clamp(min=slack)
        is_same = (actual == reference) | (actual.isnan() & reference.isnan())
        is_same |= alike_if_not_finite & ~actual.isfinite() & ~reference.isfinite()
        return is_same | ((actual - reference).abs() <= allowed)

    # Functions such as `exp` and `erf` are promised to 1e-6.
    near = is_near(expected, tolerance / 10)
    if precise is not None and not near.all():
        near |= is_near(precise, 4 * float((expected - precise).abs().nan_to_num(0, 0, 0).max()))
    assert near.all(), (actual[~near][:4], expected[~near][:4])


class _DrawWatcher(TorchDispatchMode):
    """Notes whether any op draws random numbers. The samples' wrappers hide that from outside."""

    has_drawn = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        before = torch.get_rng_state()
        result = op(*args, **(kwargs or {}))
        self.has_drawn |= not torch.equal(before, torch.get_rng_state())
        return result


def usual_dtype(op):
    return torch.float32 if torch.float32 in op.supported_dtypes("cpu") else torch.int64


def check_sample(op, dtype, extreme, seed, target="cpu"):
    """Gives "compiled", "refused", or "skipped" where eager has no answer.

    Random results are compared by their shapes and dtypes alone.
    """
    choose = random.Random(seed)
    if op.name.endswith(_UNDEFINED_IF_NOT_FINITE.get(extreme, ())):
        return "skipped"
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        samples = (
            list(op.sample_inputs("cpu", dtype)) if dtype in op.supported_dtypes("cpu") else []
        )
        if not samples:
            return "skipped"
        sample = choose.choice(samples)
        torch.manual_seed(seed)
        first = (
            EXTREMES[extreme](sample.input)
            if dtype.is_floating_point and _is_dense(sample.input)
            else sample.input
        )
        leaves, structure = pytree.tree_flatten((first, sample.args, sample.kwargs))
        inputs = [x for x in leaves if isinstance(x, torch.Tensor)]

        def model(*tensors):
            given = iter(tensors)
            filled = [next(given) if isinstance(x, torch.Tensor) else x for x in leaves]
            x, args, kwargs = pytree.tree_unflatten(filled, structure)
            result = op.op(x, *args, **kwargs)
            return result.values if op.name in _ANY_POSITION else result

        def run(function, convert=torch.clone):
            return pytree.tree_leaves(function(*map(convert, inputs)))

        try:
            expected = run(model)
        except (RuntimeError, ValueError, IndexError):
            return "skipped"
        try:
            compiled = qcompile.compile(model, tuple(x.clone() for x in inputs), target)
        except qcompile.UnsupportedError:
            return "refused"
        with _DrawWatcher() as watcher:
            run(model)
        if watcher.has_drawn:
            assert list(map(_type_of, run(compiled))) == list(map(_type_of, expected))
            return "compiled"
        try:
            precise = run(model, lambda x: x.double() if x.is_floating_point() else x.clone())
        except (RuntimeError, ValueError):
            precise = [None] * len(expected)
        for ours, theirs, best in zip(run(compiled), expected, precise, strict=True):
            if isinstance(theirs, torch.Tensor):
                # Whether infinities cancel to NaN depends on the order of a sum.
                assert_keeps_tolerance(
                    ours, theirs, best, alike_if_not_finite=extreme == "infinite"
                )
            else:
                assert ours == theirs
    return "compiled"


def check_op(op, target="cpu"):
    """One sample. The ops take turns at the kinds of extreme value, where eager defines those."""
    extreme = list(EXTREMES)[_NUMBERS[op.full_name] // _NEIGHBOURS % len(EXTREMES)]
    outcome = check_sample(op, usual_dtype(op), extreme, 0, target)
    return (
        check_sample(op, usual_dtype(op), "plain", 0, target) if outcome == "skipped" else outcome
    )


def _type_of(x):
    return x.dtype, x.shape


def _is_dense(x):
    return isinstance(x, torch.Tensor) and x.layout == torch.strided and x.is_floating_point()
