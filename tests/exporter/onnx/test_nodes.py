"""ONNX's own tests of single ops, from the installed package."""

import pytest

from qcompile.exporter.onnx import capture  # noqa: F401  (registers the translators)
from qcompile.exporter.onnx.registry import TRANSLATORS
from tests.support import must_compile
from tests.support.node_samples import QUANTIZED, cases_by_op, check, passes, variants

TRANSLATED = sorted({name for domain, name in TRANSLATORS if not domain} - set(QUANTIZED))
SHARDS = 8


@pytest.fixture(scope="module")
def cases():
    return cases_by_op()


def assert_none_is_lost(cases):
    """The others may be refused, but not wrong."""
    refused = {case.name for case in cases if not passes(case)}
    assert sorted(refused & must_compile.names("onnx")) == []


@pytest.mark.slow
def test_the_cases_that_must_pass_are_among_onnxs(cases):
    """Another release of onnx may lack some."""
    listed = must_compile.names("onnx")
    assert len(listed - {x.name for each in cases.values() for x in each}) < len(listed) / 5


def test_there_are_43_quantized_cases(cases):
    assert sum(len(cases[op]) for op in QUANTIZED) >= 43


@pytest.mark.slow
@pytest.mark.parametrize("op", QUANTIZED)
def test_quantized_ops_pass_with_run_time_and_with_constant_parameters(cases, op):
    assert cases[op]
    for case in cases[op]:
        for model in variants(case):
            check(case, model)


@pytest.mark.slow
@pytest.mark.parametrize("op", TRANSLATED)
def test_translated_ops_pass_or_are_refused(cases, op):
    assert_none_is_lost(cases[op])


@pytest.mark.slow
@pytest.mark.parametrize("shard", range(SHARDS))
def test_other_ops_pass_by_their_definitions_or_are_refused(cases, shard):
    others = sorted(cases.keys() - {*QUANTIZED, *TRANSLATED})[shard::SHARDS]
    assert_none_is_lost(case for op in others for case in cases[op])
