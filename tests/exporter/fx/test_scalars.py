"""Numbers that do not fit their tensor, and numbers that Python reads from a tensor."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import qcompile
from qcompile import api
from tests.support.chains import assigned
from tests.support.graphs import assert_same, matches_eager

MASK, ROWS = torch.tensor([True, False, True, False]), torch.tensor([0, 2])
USES = [
    lambda x, n: x + n,
    lambda x, n: x * n,
    lambda x, n: x.add(x, alpha=n),
    lambda x, n: x < n,
    lambda x, n: x == n,
    lambda x, n: x.clamp(min=n),
    lambda x, n: x.clone().clamp_(max=n),
    lambda x, n: F.threshold(x, 5, n),
    lambda x, n: torch.where(MASK, x, n),
    lambda x, n: x.masked_fill(MASK, n),
    lambda x, n: torch.full_like(x, n),
    lambda x, n: F.pad(x, (1, 1), value=n),
    lambda x, n: x.index_fill(0, ROWS, n),
    lambda x, n: x.scatter(0, ROWS, n),
    lambda x, n: assigned(x, 1, n),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "number"),
    [(torch.uint8, 300), (torch.uint8, -3), (torch.int32, 2**32 + 5), (torch.float16, 1e6)],
)
def test_a_number_outside_the_dtype_is_treated_as_in_eager(dtype, number):
    x, taken = torch.tensor([1, 3, 100, 127], dtype=dtype), []
    for use in USES:
        try:
            use(x, number)
            taken.append(use)
        except RuntimeError:
            with pytest.raises(qcompile.UnsupportedError, match=r"outside the range|overflow"):
                api.capture(lambda x, use=use: use(x, number), (x,))
    assert taken and (len(taken) < len(USES) or number < 0)
    matches_eager(lambda x: [use(x, number) for use in taken], x)


def test_bounds_of_random_integers():
    x, before = torch.zeros(2, dtype=torch.uint8), torch.get_rng_state()
    api.capture(lambda x: torch.randint_like(x, 256), (x,))
    with pytest.raises(qcompile.UnsupportedError, match="300 is outside the range of uint8"):
        api.capture(lambda x: torch.randint_like(x, 300), (x,))
    assert torch.equal(torch.get_rng_state(), before)


def test_a_size_that_serves_as_a_number_is_checked_at_each_call():
    def model(x):
        return x.clamp(max=x.shape[0])

    x = torch.arange(300).to(torch.uint8)
    compiled = matches_eager(model, x[:9], dynamic_shapes=({0: Dim("rows")},))
    assert_same(compiled(x[:255]), model(x[:255]))
    with pytest.raises(qcompile.InputError, match="at most 255"):
        compiled(x[:256])


@pytest.mark.parametrize(
    ("dtype", "fits", "outside"),
    [(torch.uint8, -3, 256), (torch.int8, 127.0, -129.0), (torch.float16, -torch.inf, 1e6)],
)
@pytest.mark.parametrize("fill", [USES[9], USES[12]])
def test_a_tensor_that_serves_as_a_number_is_checked_at_each_call(fill, dtype, fits, outside):
    x = torch.ones(4, dtype=dtype)
    compiled = matches_eager(fill, x, torch.tensor(fits))
    with pytest.raises(qcompile.InputError, match="outside the range"):
        compiled(x, torch.tensor(outside))


def test_int_and_float_read_a_tensor_as_item_does():
    def model(x, n):
        assert isinstance(2, int) and int("12", 3) == 5 and type(float(2)) == float  # noqa: E721
        return (
            x[: int(n)],
            x.new_ones(int(n.item()) + 1),
            x[int(n * 0.6)],
            x / float(n),
            x.long() * float(n),
        )

    x = torch.randn(5, 2)
    compiled = matches_eager(model, x, torch.tensor(2))
    assert_same(compiled(x, torch.tensor(4)), model(x, torch.tensor(4)))
    assert not {"int", "float"} & set(globals())


@pytest.mark.slow
@pytest.mark.parametrize(
    "code",
    [
        "x[: int(n)] * (type(2) is int)",
        "x[: int(n)] * torch.ones(1, dtype=int)",
        "[x for _ in range(int(n))]",
        "x if n else -x",
    ],
)
def test_a_refusal_names_the_line_and_prints_nothing(code, capfd):
    model = eval(f"lambda x, n: {code}", {"torch": torch})
    with pytest.raises(qcompile.UnsupportedError, match="<string>:1 needs a value that depends"):
        api.capture(model, (torch.ones(3), torch.tensor(2)))
    assert capfd.readouterr() == ("", "")
