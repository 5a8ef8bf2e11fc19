"""The quick forms. `tests/hunt.py` has the long ones."""

import pytest
from hypothesis import settings

from tests.support import must_compile
from tests.support.op_samples import OPS, check_op
from tests.support.random_graphs import check_graph

SHARDS = 6


def test_importing_the_samples_keeps_our_hypothesis_profile():
    assert settings.get_current_profile_name() in ("quick", "long")


@pytest.mark.slow
@pytest.mark.parametrize("shard", range(SHARDS))
def test_a_sample_of_every_op(shard):
    missed = set()
    for op in OPS[shard::SHARDS]:
        try:
            if check_op(op) != "compiled":
                missed.add(op.full_name)
        except Exception as error:
            error.add_note(op.full_name)
            raise
    assert sorted(missed & must_compile.names("torch")) == []


def test_the_ops_that_must_compile_are_among_the_samples():
    """Another release of PyTorch may rename a few."""
    listed = must_compile.names("torch")
    assert len(listed - {op.full_name for op in OPS}) < len(listed) / 50


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "target"), [*((x, "cpu") for x in (0, 1, 2, 4, 5, 6, 7, 1004)), (8, "cuda-sim")]
)
def test_a_random_graph_at_any_size(seed, target):
    assert "right" in check_graph(seed, target)
