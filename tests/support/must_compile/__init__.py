"""The samples of each framework that compile, so that losing one fails a test.

`./run -m tests.count_ops torch --record`, or `onnx`, adds to a list.
"""

from pathlib import Path


def _file(framework):
    return Path(__file__).with_name(f"{framework}.txt")


def names(framework):
    return set(_file(framework).read_text().split())


def record(framework, more):
    _file(framework).write_text("".join(f"{x}\n" for x in sorted(names(framework) | more)))
