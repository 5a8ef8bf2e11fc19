"""Counts the ops that compile: `./run -m tests.count_ops onnx` or `torch`.

Each case is compiled and run. It prints those that are refused or wrong, and fails if any is wrong.
`--record` adds those that compile to the list in `must_compile`, which the tests then hold them to.
"""

import argparse
import logging
import os
import traceback
from collections import Counter, defaultdict
from functools import partial

import onnx

from tests.support import must_compile


def onnx_cases(target):
    """ONNX's node tests of one standard op, whose inputs and results are tensors of numbers."""
    from tests.support.node_samples import QUANTIZED, cases_by_op, passes

    def outcome(case):
        return "compiled" if passes(case, target) else "refused"

    for op, cases in sorted(cases_by_op().items()):
        for case in cases:
            graph = case.model.graph
            types = {x.type.tensor_type.elem_type for x in (*graph.input, *graph.output)}
            is_numeric = types.isdisjoint([onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING])
            if is_numeric and not graph.node[0].domain:
                group = "quantized node tests" if op in QUANTIZED else "other node tests"
                yield group, op, case.name, partial(outcome, case)


def torch_cases(target):
    """One sample of each entry of `op_db` whose results are defined, in float32 or else int64."""
    from tests.support.op_samples import OPS, check_op

    for op in OPS:
        yield "op_db", op.name, op.full_name, partial(check_op, op, target)


def main():
    sources = {"onnx": onnx_cases, "torch": torch_cases}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", choices=sources)
    parser.add_argument("ops", nargs="*", help="only the cases of these ops")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--record", action="store_true")
    options = parser.parse_args()
    os.environ["QCOMPILE_CACHE_DIR"] = ""
    logging.disable(logging.CRITICAL)
    counts, compiled = defaultdict(Counter), set()
    for group, op, name, check in sources[options.source](options.target):
        if options.ops and op not in options.ops:
            continue
        try:
            outcome, cause = check(), ""
        except Exception as error:
            outcome, cause = "wrong", " ".join(traceback.format_exception_only(error))
        counts[group][outcome] += 1
        if outcome == "compiled":
            compiled.add(name)
        else:
            print(f"{outcome}: {name}", *cause.split(), flush=True)
    if options.record:
        must_compile.record(options.source, compiled)
    for group, outcomes in counts.items():
        print(f"{group}: {outcomes['compiled']} of {outcomes.total()} compile; {dict(outcomes)}")
    return any(outcomes["wrong"] for outcomes in counts.values())


if __name__ == "__main__":
    raise SystemExit(main())
