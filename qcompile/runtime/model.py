"""The callable that users hold."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from qcompile.errors import ArtifactError, InputError, SizeError
from qcompile.files import replacing
from qcompile.report import Report
from qcompile.runtime import artifact, seeds
from qcompile.runtime.calls import Arguments
from qcompile.runtime.device import runner_for
from qcompile.runtime.manifest import Contents
from qcompile.runtime.program import CallSizes, Program, Runner
from qcompile.runtime.shortcut import Shortcut, assigning, with_sizes, writing
from qcompile.runtime.state import growing, moved_to, sized
from qcompile.signature import Signature, SizeSpec, TensorSpec, Value, values_of

_MOST_REMEMBERED_SHAPES = 256
_NO_SHORTCUT = Shortcut(-1, bool, bool)


class CompiledModel:
    """Call it as you would the source. `report` tells what the compiler did."""

    def __init__(
        self,
        program: Program,
        signature: Signature,
        report: Report,
        state: Sequence[Any] = (),
        unsized: Mapping[int, Any] | None = None,
    ) -> None:
        self.report = report
        self._program, self._signature, self._state = program, signature, tuple(state)
        self._builds: tuple[tuple[Program, Report], ...] = ()  # as in `Contents`
        self._loaded: Runner | None = None
        self._unsized = unsized or {}
        self._seeds = seeds.Seeds(signature) if seeds.SPEC in signature.state else None
        self._captured: Any = None  # the source's graph, by which validation locates a fault
        self._source_folders: Collection[str] = ()  # which an artifact leaves out of its messages
        # Finds or compiles a model for sizes that this one refuses.
        self._variants: Callable[[tuple[Any, ...]], CompiledModel | None] | None = None
        self._output_dtypes = [dtype for dtype, _ in signature.output_buffers]
        self._shortcuts: dict[tuple[Any, ...], Shortcut] = {}
        self._latest = _NO_SHORTCUT
        self._defers = False

    @classmethod
    def _of(cls, contents: Contents) -> CompiledModel:
        model = cls(contents.program, contents.signature, contents.report, contents.state)
        model._builds = contents.builds
        return model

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
        parts = self._encoded()
        with replacing(path) as file:
            file.writelines(parts)

    def check_indices(self) -> None:
        """Waits for earlier calls, and raises the `IndexError` that any of them deferred."""
        self._runner.check_indices()

    def _contents(self) -> Contents:
        state = sized(self._state, self._unsized)
        return Contents(self._program, self._signature, self.report, state, self._builds)

    def _encoded(self) -> list[artifact.Bytes]:
        return artifact.encode(self._contents(), self._source_folders)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (b"".join(self._encoded()),)

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        if named and set(named) == set(rest := self._signature.names[len(inputs) :]):
            inputs, named = (*inputs, *map(named.get, rest)), {}
        count, fits, call = self._latest
        if len(inputs) == count and not named and fits(*inputs):
            return call(*inputs)
        key = tuple(x if type(x) is int else getattr(x, "shape", None) for x in inputs)
        shortcut = None if named else self._shortcuts.get(key)
        if shortcut is None or not shortcut.fits(*inputs):
            return self._checked_call(inputs, named, key)
        self._latest = shortcut
        return shortcut.call(*inputs)

    @property
    def _runner(self) -> Runner:
        if self._builds and not self._loaded and self._program.target.missing_here():
            lacks = (f"{x.target.name} needs {x.target.missing_here()[0]}" for x, _ in self._builds)
            raise ArtifactError(f"this CPU runs none of the model's targets: {'; '.join(lacks)}")
        self._loaded = self._loaded or runner_for(self._program)
        return self._loaded

    def _checked_call(
        self, inputs: tuple[Any, ...], named: dict[str, Any], key: tuple[Any, ...]
    ) -> Any:
        device = next((x.device for x in inputs if getattr(x, "is_cuda", False)), None)
        if self._program.target.name == "cuda":
            self._runner.start()  # a missing driver or GPU is the first thing to say
            if device:
                self._state = tuple(moved_to(x, device) for x in self._state)
        state = self._state
        if self._seeds:
            state = (*state[:-1], self._seeds.draw())
        try:
            with growing(self._state, self._unsized):
                arguments = Arguments(self._signature, inputs, named, state, self._program.target)
                return self._run(arguments, inputs, None if named else key)
        except SizeError:
            variant = self._variants(inputs) if self._variants else None
            if variant is None:
                raise
        variant.defer_index_errors = self.defer_index_errors
        return variant(*inputs)

    def _takes(self, inputs: tuple[Any, ...]) -> bool:
        try:
            self._runner.sizes(
                Arguments(
                    self._signature, inputs, {}, sized(self._state, self._unsized)
                ).given_sizes
            )
        except InputError:
            return False
        return True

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

        self._runner.defers_index_errors = self.defer_index_errors
        sizes = self._runner.sizes(arguments.given_sizes)
        final = self._runner.execute(sizes, arguments.buffers, allocate, tensors)
        if key is not None and self._is_direct(inputs, arguments):
            if len(self._shortcuts) >= _MOST_REMEMBERED_SHAPES:
                self._shortcuts.clear()
            self._shortcuts[key] = self._shortcut(inputs, arguments, sizes)
        return arguments.finish(outputs, final.size_outputs)

    def _tensors_among(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        pairs = zip(self._signature.inputs, inputs, strict=True)
        return *(x for spec, x in pairs if isinstance(spec, TensorSpec)), *self._state

    def _is_direct(self, inputs: tuple[Any, ...], arguments: Arguments) -> bool:
        """Whether the call took sizes, and plain tensors as they were, and made plain tensors."""
        signature = self._signature
        specs = (
            *(spec for spec in signature.inputs if not isinstance(spec, SizeSpec)),
            *signature.outputs,
            *signature.state,
        )
        return (
            self._program.layout.stages == 1
            and not self._seeds
            and all(x.kind == "leaf" for x in signature.arguments)
            and all(isinstance(spec, TensorSpec) and spec.scheme is None for spec in specs)
            and len(tensors := self._tensors_among(inputs)) > len(self._state)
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
        if len(in_place) == len(written):
            shortcut = library.shortcut(self._runner, signature, sizes, tensors)
        else:
            shortcut = assigning(
                self._runner, library, signature, sizes, tensors, written, in_place
            )
        if written:
            shortcut = writing(shortcut, library, arguments.buffers, self._state, written)
        return with_sizes(shortcut, inputs, is_size) if any(is_size) else shortcut


def _unpickle(data: bytes) -> CompiledModel:
    """Stored pickles name this function."""
    return CompiledModel._of(artifact.decode(memoryview(data), "the pickled model"))
