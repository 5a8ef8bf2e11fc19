"""The callable that users hold."""

from __future__ import annotations

import os
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from qcompile.errors import InputError, SizeError
from qcompile.files import replacing
from qcompile.runtime import seeds
from qcompile.runtime.arguments import Arguments
from qcompile.runtime.calls.runner import CallSizes, Runner
from qcompile.runtime.calls.shortcut import (
    Shortcut,
    assigning,
    returning_list,
    with_constants,
    with_sizes,
    writing,
)
from qcompile.runtime.cuda.runner import runner_for
from qcompile.runtime.executable import Executable
from qcompile.runtime.format import artifact
from qcompile.runtime.state import growing, moved_to, sized
from qcompile.signature import SizeSpec, TensorSpec, Value, values_of

_MOST_REMEMBERED_SHAPES = 256
_NO_SHORTCUT = Shortcut(-1, bool, bool)


@dataclass(frozen=True)
class Source:
    """What a model keeps of the one that it was compiled from. A loaded model has none of it."""

    captured: Any = None  # its graph, by which validation locates a fault
    # For each position in the state whose tensor gets its size at the first call, its value then.
    unsized: Mapping[int, Any] = field(default_factory=dict)
    # Finds or compiles a model for sizes that this one refuses.
    variants: Callable[[tuple[Any, ...]], CompiledModel | None] | None = None


class CompiledModel:
    """Call it as you would the source. `report` tells what the compiler did.

    It is one entry point of an executable, with the state that its calls change.
    """

    def __init__(
        self,
        executable: Executable,
        state: Sequence[Any] = (),
        source: Source | None = None,
        *,
        entry: str | None = None,
        timers: array[int] | None = None,
    ) -> None:
        self.executable, self.source = executable, source or Source()
        self.entry = executable.first if entry is None else executable.entries[entry]
        self.report, self.state = self.entry.report, tuple(state)
        self._program, self._signature = self.entry.program, (signature := self.entry.signature)
        self._timers = timers
        self._loaded: Runner | None = None
        self._seeds = seeds.Seeds(signature) if seeds.SPEC in signature.state else None
        self._output_dtypes = [dtype for dtype, _ in signature.output_buffers]
        self._shortcuts: dict[tuple[Any, ...], Shortcut] = {}
        self._latest = _NO_SHORTCUT
        self._defers = False

    @property
    def inputs(self) -> tuple[Value, ...]:
        """Each tensor and integer that a call takes, with its `name`, `dtype` and `shape`."""
        return values_of(self._signature.inputs)

    @property
    def outputs(self) -> tuple[Value, ...]:
        return values_of(self._signature.outputs)

    @property
    def target(self) -> str:
        """The name of the target whose code is in use."""
        return self._program.target.name

    @property
    def metadata(self) -> dict[str, str]:
        """An ONNX model's `metadata_props`."""
        return dict(self._signature.header.metadata) if self._signature.header else {}

    @property
    def defer_index_errors(self) -> bool:
        """On a GPU: raise a bad index from a later call or `check_indices`, and so never wait."""
        return self._defers

    @defer_index_errors.setter
    def defer_index_errors(self, defers: bool) -> None:
        if bool(defers) != self._defers:
            self._defers, self._shortcuts, self._latest = bool(defers), {}, _NO_SHORTCUT

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one `.qcm` file, whole or not at all. `qcompile.load` opens it."""
        parts = artifact.encode(self.contents)
        with replacing(path) as file:
            file.writelines(parts)

    def check_indices(self) -> None:
        """Waits for earlier calls, and raises the `IndexError` that any of them deferred."""
        self.runner.check_indices()

    @property
    def contents(self) -> artifact.Contents:
        """With the state as the next call will find it."""
        return artifact.Contents(self.executable, sized(self.state, self.source.unsized))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (b"".join(artifact.encode(self.contents)),)

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        if named and set(named) == set(rest := self._signature.names[len(inputs) :]):
            inputs, named = (*inputs, *map(named.get, rest)), {}
        count, fits, call = self._latest
        if len(inputs) == count and not named and fits(*inputs):
            return call(*inputs)
        shortcut = None if named else self.shortcut_for(inputs)
        return shortcut.call(*inputs) if shortcut else self._checked_call(inputs, named)

    def shortcut_for(self, inputs: tuple[Any, ...]) -> Shortcut | None:
        """There is one only if inputs just like these passed the checks in an earlier call."""
        if len(inputs) == (latest := self._latest).inputs and latest.fits(*inputs):
            return latest
        shortcut = self._shortcuts.get(_shapes(inputs))
        if shortcut is None or not shortcut.fits(*inputs):
            return None
        self._latest = shortcut
        return shortcut

    @property
    def runner(self) -> Runner:
        """Loads the code at its first use."""
        return self._loaded or self.load_code()

    def load_code(self) -> Runner:
        self.entry.require_runnable()
        self._loaded = self._loaded or runner_for(self._program, self._timers)
        return self._loaded

    def _checked_call(self, inputs: tuple[Any, ...], named: dict[str, Any]) -> Any:
        if len(inputs) == 1 and not named and self._signature.is_whole_call(inputs[0]):
            return self(**inputs[0])
        device = next((x.device for x in inputs if getattr(x, "is_cuda", False)), None)
        if self._program.target.name == "cuda":
            self.runner.start()  # a missing driver or GPU is the first thing to say
            if device:
                self.state = tuple(moved_to(x, device) for x in self.state)
        state = self.state
        if self._seeds:
            state = (*state[:-1], self._seeds.draw())
        try:
            with growing(self.state, self.source.unsized):
                arguments = Arguments(self._signature, inputs, named, state, self._program.target)
                return self._run(arguments, inputs, None if named else _shapes(inputs))
        except SizeError:
            variant = self.source.variants(inputs) if self.source.variants else None
            if variant is None:
                raise
        variant.defer_index_errors = self.defer_index_errors
        return variant(*inputs)

    def takes(self, inputs: tuple[Any, ...]) -> bool:
        """Whether this build serves their types and sizes, with no variant."""
        try:
            arguments = Arguments(self._signature, inputs, {}, self.contents.state)
            self.runner.sizes(arguments.given_sizes)
        except InputError:
            return False
        return True

    def serving(self, inputs: tuple[Any, ...]) -> CompiledModel:
        """The variant that a call would go to, or else itself."""
        variants = self.source.variants
        return (variants and not self.takes(inputs) and variants(inputs)) or self

    def _run(
        self, arguments: Arguments, inputs: tuple[Any, ...], key: tuple[Any, ...] | None
    ) -> Any:
        tensors, outputs = arguments.tensors, list[Any]()
        in_place = dict(self._program.layout.in_place)

        def allocate(known: CallSizes) -> list[Any]:
            for at, (dtype, shape) in enumerate(
                zip(self._output_dtypes, known.output_shapes, strict=True)
            ):
                outputs.append(
                    arguments.buffers[in_place[at]]
                    if at in in_place
                    else tensors.empty(dtype, shape)
                )
            return outputs

        self.runner.defers_index_errors = self.defer_index_errors
        sizes = self.runner.sizes(arguments.given_sizes)
        final = self.runner.execute(sizes, arguments.buffers, allocate, tensors)
        if key is not None and self._is_direct(inputs, arguments):
            if len(self._shortcuts) >= _MOST_REMEMBERED_SHAPES:
                self._shortcuts.clear()
            self._shortcuts[key] = self._shortcut(inputs, arguments, sizes)
        return arguments.finish(outputs, final.size_outputs)

    def _tensors_among(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        pairs = zip(self._signature.inputs, inputs, strict=True)
        return *(x for spec, x in pairs if isinstance(spec, TensorSpec)), *self.state

    def _is_direct(self, inputs: tuple[Any, ...], arguments: Arguments) -> bool:
        """Whether the call took sizes, and plain tensors as they were, and made plain tensors."""
        signature = self._signature
        specs = (
            *(spec for spec in signature.inputs if not isinstance(spec, SizeSpec)),
            *(spec for spec in signature.outputs if isinstance(spec, TensorSpec | SizeSpec)),
            *signature.state,
        )
        return (
            self._program.layout.stages == 1
            and not self._seeds
            and all(x.kind == "leaf" for x in signature.arguments)
            and all(isinstance(spec, TensorSpec) and spec.scheme is None for spec in specs)
            and len(tensors := self._tensors_among(inputs)) > len(self.state)
            and all(map(arguments.tensors.is_taken_as_is, tensors, arguments.buffers))
        )

    def _shortcut(
        self, inputs: tuple[Any, ...], arguments: Arguments, sizes: CallSizes
    ) -> Shortcut:
        signature, library, tensors = (
            self._signature,
            arguments.tensors,
            self._tensors_among(inputs),
        )
        is_size = [isinstance(spec, SizeSpec) for spec in signature.inputs]
        written = [at - sum(is_size[:at]) for at, _ in signature.updates]
        in_place = dict(self._program.layout.in_place)
        made = [spec for spec in signature.outputs if isinstance(spec, TensorSpec)]
        if has_constants := len(made) < len(signature.outputs):
            signature = returning_list(signature, made)
        if len(in_place) == len(written):
            shortcut = library.shortcut(self.runner, signature, sizes, tensors)
        else:
            shortcut = assigning(self.runner, library, signature, sizes, tensors, written, in_place)
        if has_constants:
            shortcut = with_constants(shortcut, self._signature)
        if written:
            shortcut = writing(shortcut, library, arguments.buffers, self.state, written)
        return with_sizes(shortcut, inputs, is_size) if any(is_size) else shortcut


def _shapes(inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(x if type(x) is int else getattr(x, "shape", None) for x in inputs)


def _unpickle(data: bytes) -> CompiledModel:
    """Stored pickles name this function."""
    return CompiledModel(*artifact.decode(memoryview(data), "the pickled model"))
