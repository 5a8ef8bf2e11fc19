"""The long form of the random tests: `./run -m tests.hunt ops` or `graphs`."""

import argparse
import logging
import os
import random
import time
import traceback
from collections import Counter

from tests.support.op_samples import DTYPES, EXTREMES, OPS, check_sample
from tests.support.random_graphs import check_graph

refused = set()  # not worth drawing again


def op_sample(seed):
    choose = random.Random(seed)
    op, dtype = choose.choice(OPS), choose.choice(DTYPES[:1] * 4 + DTYPES)
    if (op.full_name, dtype) in refused:
        return []
    extreme = choose.choice(list(EXTREMES))
    try:
        outcome = check_sample(op, dtype, extreme, seed)
    except Exception as error:
        error.add_note(f"{op.full_name}, {dtype}, {extreme}")
        raise
    refused.update([(op.full_name, dtype)] * (outcome == "refused"))
    return [outcome]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["ops", "graphs"])
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=random.randrange(10**9), help="the first one")
    options = parser.parse_args()
    os.environ["QCOMPILE_CACHE_DIR"] = ""
    logging.disable(logging.CRITICAL)
    check = op_sample if options.kind == "ops" else check_graph
    counts, seed, end = Counter(), options.seed, time.monotonic() + 60 * options.minutes
    while time.monotonic() < end:
        try:
            counts.update(check(seed))
        except Exception as error:
            counts["FAILED"] += 1
            print(
                f"seed {seed}:",
                *" ".join(traceback.format_exception_only(error)).split(),
                flush=True,
            )
        seed += 1
    print(f"seeds {options.seed} to {seed - 1}: {dict(counts)}")
    return bool(counts["FAILED"])


if __name__ == "__main__":
    raise SystemExit(main())
