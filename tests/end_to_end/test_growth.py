"""Long and wide graphs. Work is counted, never timed."""

import cProfile
import pstats
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.export import Dim

import qcompile
from qcompile import api, onnx_backend
from qcompile.cli import main
from qcompile.exporter.layers.control import loops
from qcompile.ir.arithmetic import choose, floor_divide, running_totals, spelled_out
from qcompile.ir.polynomial import Substitution, Symbol, atoms_of, terms_of, total
from qcompile.targets import find_target
from tests.support.onnx_graphs import model_of
from tests.support.oracles import check, floats, randn

TARGETS = pytest.mark.parametrize("target", ["cpu", "cuda-sim"])
CONSTANTS = {
    "zero": np.float32(0),
    "one": np.int64([1]),
    "far": np.int64([2**62]),
    "twice": np.int64(2),
    "rows_of_8": np.int64([-1, 8]),
    "row": floats(1, 8),
    "w": np.eye(8, dtype=np.float32)[::-1],
}
BRANCHES = """s@ = ReduceSum<keepdims=0>(x@)  c@ = Greater(s@, zero)
    x# = If(c@) <then_branch = t () => (float[?, ?] a@) { a@ = %s },
                 else_branch = e () => (float[?, ?] b@) { b@ = Neg(x@) }>"""
# In each, `@` is the number of the step and `#` that of the next.
STEPS = {
    "ifs": BRANCHES % "Abs(x@)",
    "ifs of unlike sizes": BRANCHES % "Concat<axis=0>(x@, row)",
    "products": "x# = MatMul(x@, w)",
    "slices": "x# = Slice(x@, one, far)",
    "doublings": "x# = Concat<axis=0>(x@, x@)",
    "transposes": "t@ = Transpose(x@)  x# = Reshape(t@, rows_of_8)",
}


def chain(step, count, dtype="float"):
    body = " ".join(step.replace("@", str(at)).replace("#", str(at + 1)) for at in range(count))
    return model_of(f"({dtype}[n, 8] x0) => ({dtype}[?, ?] x{count}) {{ {body} }}", **CONSTANTS)


def joined(count, axis=0):
    shapes = (f"n{at}, 5" if axis == 0 else f"5, n{at}" for at in range(count))
    inputs = ", ".join(f"float[{shape}] x{at}" for at, shape in enumerate(shapes))
    names = ", ".join(f"x{at}" for at in range(count))
    return model_of(f"({inputs}) => (float[?, ?] y) {{ y = Concat<axis={axis}>({names}) }}")


def summed(count):
    inputs = ", ".join(f"float[n{at}] x{at}" for at in range(count))
    names = ", ".join(f"x{at}" for at in range(count))
    return model_of(f"({inputs}) => (float[?] y) {{ y = Sum({names}) }}")


def calls_to_compile(model):
    with cProfile.Profile() as profile:
        qcompile.compile(model)
    return pstats.Stats(profile).total_calls


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "count"),
    [
        (joined, 20),
        (summed, 50),
        (lambda count: chain(STEPS["ifs"], count), 15),
        (lambda count: chain(STEPS["products"], count), 60),
        (lambda count: chain(STEPS["slices"], count), 25),
    ],
    ids=["concat", "inputs", "ifs", "products", "slices"],
)
def test_three_times_the_graph_takes_about_three_times_the_work(build, count):
    qcompile.compile(build(2))  # so that no import is counted
    assert calls_to_compile(build(3 * count)) < 3.6 * calls_to_compile(build(count))


@pytest.mark.slow
@TARGETS
@pytest.mark.parametrize("axis", [0, 1])
def test_many_symbolic_parts_are_joined(axis, target):
    parts = [floats(at % 4, 5) + at for at in range(20)]
    check(joined(20, axis), [x.T if axis else x for x in parts], target=target)


def test_the_parts_of_a_wide_concatenation_share_their_code():
    lowered, _ = api.lowered(api.capture(joined(40), None), find_target("cpu"))
    assert len(lowered.kernels) == 1 and len(lowered.functions) <= 3


def test_cat_takes_many_symbolic_parts():
    def model(*parts):
        return torch.cat(parts).relu().flatten()

    calls = ([randn(2 + (at + shift) % 3, 4) for at in range(20)] for shift in (0, 1))
    check(model, *map(tuple, calls), target="cpu", shapes=(({0: Dim.DYNAMIC},) * 20,))


def test_the_sizes_of_a_long_run_of_branches_stay_short():
    graph = api.capture(chain(STEPS["ifs of unlike sizes"], 400), None).graph
    assert max(x.depth for node in graph.nodes for dim in node.shape for x in atoms_of(dim)) < 16
    rows = Substitution({**dict.fromkeys(graph.hints, 1)}).integer(graph.outputs[0].shape[0])
    assert rows == 401


@pytest.mark.slow
@TARGETS
def test_a_named_size_lasts_from_stage_to_stage(target):
    x = floats(3, 8)
    check(chain(STEPS["ifs of unlike sizes"], 15), (x,), (-9 * abs(x),), target=target)


@given(st.lists(st.integers(0, 9), max_size=80))
def test_named_totals_keep_their_values(values):
    symbols = [Symbol(f"n{at}") for at, _ in enumerate(values)]
    sums = running_totals(x.value for x in symbols)
    known = Substitution(dict(zip(symbols, values, strict=True)))
    assert [known.integer(x) for x in reversed(sums)] == np.cumsum([0, *values])[::-1].tolist()
    assert max(len(terms_of(x)) for x in sums) <= 16
    assert spelled_out(sums[-1]) == total(x.value for x in symbols)


def test_a_formula_deeper_than_the_stack_is_evaluated():
    size = (n := Symbol("n")).value
    value = 7
    for _ in range(600):
        size = choose(size - 50, floor_divide(size, 3), 2 * size + 1)
        value = value // 3 if value >= 50 else 2 * value + 1
    assert Substitution({n: 7}).integer(size) == value


def test_powers_of_sizes_are_not_multiplied_out():
    steps = " ".join(f"t{at} = Sub(s{at}, one)  s{at + 1} = Mul(t{at}, s{at})" for at in range(40))
    model = model_of(f"(float[n, m] x) => (int64[2] s40) {{ s0 = Shape(x) {steps} }}", **CONSTANTS)
    check(model, (floats(2, 1),), target="cpu")


def test_a_size_that_overflows_is_refused():
    model = model_of("(float[n] x) => (float[?] y) { y = Tile(x, times) }", times=np.int64([2**62]))
    with pytest.raises(qcompile.InputError, match="281,474,976,710,656 elements"):
        qcompile.compile(model)(floats(4))


def test_doubling_again_and_again_takes_several_kernels():
    compiled = check(chain(STEPS["doublings"], 9), (floats(1, 8),), target="cpu")
    assert len(compiled.report.kernels) == 3


def test_indices_of_indices_take_several_kernels():
    model = chain("x# = GatherElements(x@, x@)", 10, "int64")
    check(model, (np.random.default_rng(0).integers(0, 50, (50, 8)),), target="cpu")


@pytest.mark.slow
def test_the_index_of_many_transposes_does_not_overflow():
    check(chain(STEPS["transposes"], 24), (floats(3, 8),), (floats(1001, 8),), target="cpu")

    def shuffled(x):
        for _ in range(6):
            x = x.t().reshape(3, 10_007)
        return x

    check(shuffled, (randn(3, 10_007),), target="cpu")


def test_a_mask_may_follow_a_mask_of_a_dynamic_batch():
    def model(x):
        rows = x[x[:, 0] > 0]
        return rows[rows > 0]

    x = randn(20, 16)
    check(model, (x,), (x[:3],), (-x.abs(),), target="cpu", shapes=({0: Dim("n")},))


def growing(limit):
    """Appends a row at each step up to `last`, and also stacks the rows if `limit` is "most"."""
    stack, row = ("float[?, 1, 8] rows", ", float[1, 8] r") if limit == "most" else ("", "")
    return model_of(
        f"""(int64 last, int64 most, float[n, 8] x) => (float[?, 8] y {"," * bool(row)} {stack}) {{
            y {", rows" * bool(row)} = Loop({limit}, yes, x)
            <body = b (int64 i, bool c, float[?, 8] s) => (bool d, float[?, 8] t {row}) {{
                d = Less(i, last)  k = Cast<to=1>(i)  r = Add(row, k)  t = Concat<axis=0>(s, r) }}>
        }}""",
        yes=np.True_,
        largest=np.int64(2**31 - 1),
        **CONSTANTS,
    )


def steps(last, most=2**63 - 1):
    return np.array(last), np.array(most), floats(2, 8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limit", "target"), [("largest", "cpu"), ("most", "cpu"), ("", "cuda-sim")]
)
def test_a_growing_loop_gets_room_as_it_goes(limit, target):
    calls = [*map(steps, (0, 3, 254, 255, 256, 300)), steps(300, 256), steps(300, 0)]
    check(growing(limit), *calls, target=target)


def test_a_growing_loop_goes_through_every_round_and_then_names_its_limit(monkeypatch):
    monkeypatch.setattr(loops, "_GROWING_STEPS", (2, 5, 11))
    check(growing("largest"), *map(steps, (0, 4, 9)))
    compiled = check(growing("largest"), *map(steps, range(10)), target="cpu")
    with pytest.raises(qcompile.InputError, match="at most 10"):
        compiled(*steps(20))


def test_growing_loops_nest_only_so_deep():
    body = "y0 = Concat<axis=0>(s0, row)"
    for at in range(30):
        body = f"""y{at + 1} = Loop(twice, , s{at + 1}) <body = b (int64 i{at}, bool c{at},
            float[?, 8] s{at}) => (bool d{at}, float[?, 8] y{at})
            {{ d{at} = Identity(c{at}) {body} }}>"""
    model = model_of(f"(float[n, 8] s30) => (float[?, 8] y30) {{ {body} }}", **CONSTANTS)
    with pytest.raises(qcompile.UnsupportedError, match="within at most 4 others"):
        qcompile.compile(model)


def test_a_huge_tensor_of_a_few_numbers_is_not_computed_while_compiling():
    model = model_of(
        """(int8[1099511627776] x) => (float[?] y) {
            scales = Expand(scale, size)  y = DequantizeLinear<axis=0>(x, scales) }""",
        scale=np.float32([0.5]),
        size=np.int64([2**40]),
    )
    assert qcompile.compile(model).outputs[0].shape == (2**40,)


@pytest.mark.parametrize(
    ("call", "limit"),
    [
        ("Split<num_outputs=1000000000>(x)", "100,000 parts"),
        ("Range(zero, largest, least)", "281,474,976,710,656 elements"),
    ],
)
def test_a_huge_count_is_refused_with_its_limit(call, limit):
    numbers = {"zero": np.float32(0), "largest": np.float32(1e38), "least": np.float32(1e-30)}
    with pytest.raises(qcompile.UnsupportedError, match=limit):
        qcompile.compile(model_of(f"(float[n] x) => (float[?] y) {{ y = {call} }}", **numbers))


WAYS_IN = [qcompile.compile, qcompile.InferenceSession, onnx_backend.prepare]


@pytest.mark.parametrize("opened", WAYS_IN)
def test_subgraphs_too_deep_to_parse_are_refused_with_the_limit(opened, tmp_path):
    graph = (model := chain("x# = Neg(x@)", 1)).graph
    for _ in range(60):
        graph = graph.node.add().attribute.add().g
        graph.name = "inner"
    (path := tmp_path / "deep.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(qcompile.UnsupportedError, match="nested at most 32 deep"):
        opened(path)


@pytest.mark.parametrize("opened", WAYS_IN)
@pytest.mark.parametrize("stage", ["exporter.onnx.capture.normalise", "api.optimize"])
def test_a_stage_that_runs_out_of_stack_or_memory_says_so(opened, stage, tmp_path, monkeypatch):
    def endless(*arguments, **named):
        return endless()

    onnx.save(chain("x# = Neg(x@)", 1), path := tmp_path / "model.onnx")
    for fault, text in ((endless, "setrecursionlimit"), (lambda *_, **__: bytes(2**60), "memory")):
        monkeypatch.setattr(f"qcompile.{stage}", fault)
        with pytest.raises(qcompile.Error, match=text):
            opened(path)


def test_compile_and_the_command_line_do_not_read_an_oversized_file(tmp_path, monkeypatch, capsys):
    with (path := tmp_path / "large.onnx").open("wb") as file:
        file.truncate(2**31)
    read = Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda x: pytest.fail("read") if x == path else read(x))
    with pytest.raises(qcompile.InputError, match="over 2 GiB"):
        qcompile.compile(path)
    assert main(["explain", str(path)]) and "over 2 GiB" in capsys.readouterr().err
