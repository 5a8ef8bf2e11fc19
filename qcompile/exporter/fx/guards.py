"""What tracing assumed about symbolic sizes, less what only chose a memory layout.

PyTorch guards every question that its shape rules ask, such as whether a slice is contiguous. The
compiled code depends on none of those answers. But PyTorch reuses them, and its rule that a size is
at least 2, to answer the model's own questions with no guard. So those are noted here as well.
"""

from __future__ import annotations

import inspect
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import sympy
import torch

from qcompile.errors import UnsupportedError
from qcompile.exporter.fx.sizes import TorchSizes
from qcompile.torch_private import detect_fake_mode, pytree

# The translators of these work out and check their own sizes.
_SELF_CHECKING = {
    *("reshape", "view", "flatten", "unflatten", "contiguous", "reshape_as", "view_as"),
    *("matmul", "__matmul__", "linear", "conv1d", "conv2d", "__getitem__", "slice"),
}
_LAYOUT_RULES = "torch/_prims_common/"
# Their code is written to be traced: its way for larger sizes also serves 0 and 1.
_LIBRARIES = ("torch", "transformers")


def guards_of_sizes(values: Any) -> list[Any]:
    """The list in which PyTorch collects them."""
    fake_mode = detect_fake_mode(pytree.tree_leaves(values))
    return fake_mode.shape_env.guards if fake_mode and fake_mode.shape_env else []


def is_from_decomposition(guard: Any) -> bool:
    place = str(guard.sloc.framework_loc)
    return "torch/_decomp/" in place and "matmul" not in place and "should_fold" not in place


class Assumptions:
    def __init__(self) -> None:
        self.guards: list[Any] = []
        self._about_layout: set[int] = set()
        self._answers: dict[Any, bool] = {}  # whether only a library asked
        self._depth = 0

    @contextmanager
    def noting_answers(self) -> Iterator[None]:
        ask, tracer = torch.SymBool.__bool__, threading.get_ident()

        def noted(truth: torch.SymBool) -> bool:
            expression, answer = truth.node.expr, ask(truth)
            frames = traceback.walk_stack(inspect.currentframe())
            modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
            module = next(x for x in modules if x not in (__name__, "torch"))  # past `SymInt`
            is_model = module.startswith("torch.nn.") or not (
                self._depth or module.startswith("torch.")
            )
            if is_model and threading.get_ident() == tracer:
                fact = expression if answer else sympy.Not(expression)
                self._answers[fact] = (
                    self._answers.get(fact, True) and module.partition(".")[0] in _LIBRARIES
                )
            return answer

        torch.SymBool.__bool__ = noted  # type: ignore[method-assign]
        try:
            yield
        finally:
            torch.SymBool.__bool__ = ask  # type: ignore[method-assign]

    @contextmanager
    def within(self, op: str) -> Iterator[None]:
        first = len(self.guards)
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
        for at, guard in enumerate(self.guards[first:], first):
            if op in _SELF_CHECKING or _LAYOUT_RULES in str(guard.sloc.framework_loc):
                self._about_layout.add(at)

    def require(self, sizes: TorchSizes, *, layout_matters: bool) -> None:
        for at, guard in enumerate(self.guards):
            if layout_matters or at not in self._about_layout:
                sizes.require_fact(guard.expr)
        for fact, by_library in self._answers.items():
            with suppress(UnsupportedError):  # if it matters, a guard has refused it
                sizes.require_fact(fact, from_two=by_library)
