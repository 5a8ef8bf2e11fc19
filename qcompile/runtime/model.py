"""The callable that users hold."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from qcompile.report import Report
from qcompile.runtime.calls import Arguments, Shortcut
from qcompile.runtime.program import Program, Runner, Sizes
from qcompile.signature import Signature, TensorSpec

_MOST_REMEMBERED_SHAPES = 256


class CompiledModel:
    """Call it as you would the source. `report` tells what the compiler did."""

    def __init__(
        self, program: Program, signature: Signature, report: Report, state: Sequence[Any] = ()
    ) -> None:
        self.report = report
        self._program, self._signature, self._state = program, signature, tuple(state)
        self._loaded: Runner | None = None
        self._output_dtypes = [dtype for dtype, _ in signature.output_buffers]
        self._shortcuts: dict[tuple[Any, ...], Shortcut] = {}
        self._latest = Shortcut(-1, bool, bool)

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        count, fits, call = self._latest
        if len(inputs) == count and not named and fits(*inputs):
            return call(*inputs)
        key = tuple(getattr(x, "shape", None) for x in inputs)
        shortcut = None if named else self._shortcuts.get(key)
        if shortcut is None or not shortcut.fits(*inputs):
            return self._checked_call(inputs, named, key)
        self._latest = shortcut
        return shortcut.call(*inputs)

    @property
    def _runner(self) -> Runner:
        self._loaded = self._loaded or Runner(self._program)
        return self._loaded

    def _checked_call(
        self, inputs: tuple[Any, ...], named: dict[str, Any], key: tuple[Any, ...]
    ) -> Any:
        arguments = Arguments(self._signature, inputs, named, self._state)
        tensors, outputs = arguments.tensors, list[Any]()

        def allocate(known: Sizes) -> list[int]:
            outputs.extend(map(tensors.empty, self._output_dtypes, known.output_shapes))
            return list(map(tensors.address, outputs))

        addresses = list(map(tensors.address, arguments.buffers))
        sizes = self._runner.sizes(arguments.given_sizes)
        final = self._runner.run(sizes, addresses, allocate)
        if not named and self._is_direct(inputs, addresses):
            if len(self._shortcuts) >= _MOST_REMEMBERED_SHAPES:
                self._shortcuts.clear()
            self._shortcuts[key] = tensors.shortcut(self._runner, self._signature, sizes, inputs)
        return arguments.finish(outputs, final.size_outputs)

    def _is_direct(self, inputs: tuple[Any, ...], addresses: list[int]) -> bool:
        """Whether the call took plain tensors as they were, and made only plain tensors."""
        signature = self._signature
        specs = (*signature.inputs, *signature.outputs)
        return (
            bool(inputs)
            and self._program.layout.stages == 1
            and not signature.updates
            and all(isinstance(spec, TensorSpec) and spec.scheme is None for spec in specs)
            and all(hasattr(x, "data_ptr") for x in inputs)
            and all(x.numel() for x in inputs)
            and [x.data_ptr() for x in inputs] == addresses
        )
