"""The session itself: ONNX Runtime's arguments and methods, over compiled models."""

from __future__ import annotations

import os
import sys
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from qcompile.errors import Error, InputError
from qcompile.files import ARTIFACT_MAGIC, existing_file, first_bytes, kind_of
from qcompile.host.locks import PerProcess
from qcompile.runtime.format import artifact
from qcompile.runtime.memory import Array
from qcompile.session.bindings import IOBinding, OrtValue
from qcompile.session.description import ModelMetadata, NodeArg, Options, header_for, node_args
from qcompile.session.feeds import checked_feeds
from qcompile.session.models import Models, Stored
from qcompile.session.specialising import Specialising

_PROVIDER = "CPUExecutionProvider"
_background = PerProcess(ThreadPoolExecutor)


class InferenceSession:
    """Runs a `.onnx` or `.qcm` file, on the CPU, or the bytes of one.

    Only a path that ends in `.qcm` may hold native code, unless `native_code` is set.
    Of `sess_options`, only `intra_op_num_threads` has an effect. Other keyword arguments steer
    ONNX Runtime's optimiser, and are ignored.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        *,
        native_code: bool = False,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"a session needs a path or bytes, not {type(path_or_bytes).__name__}")
        threads = getattr(sess_options, "intra_op_num_threads", 0)
        if not isinstance(threads, int):
            raise InputError(f"intra_op_num_threads must be a count, not {threads!r}")
        self._options = sess_options
        self.set_providers(providers, provider_options)
        self._models = _opened(path_or_bytes, max(threads, 0), native_code)
        # Optimum reads this private name of ONNX Runtime's.
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._header = header_for(self._models.header, self._models.signature)
        self._outputs = node_args(self._header.outputs)  # generation loops ask at every token
        self._positions = {x.name: at for at, x in enumerate(self._header.outputs)}

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Array]:
        """The named outputs, or all of them. Any number of threads may call it at once."""
        if isinstance(output_names, str):
            raise InputError(f"output_names must be a list; write [{output_names!r}]")
        for name in (names := list(output_names or ())):
            if name not in self._positions:
                raise InputError(f"the model has no output {name!r}, only {list(self._positions)}")
        if getattr(run_options, "terminate", False):
            raise Error("the call was not made, because run_options.terminate is set")
        models = self._models
        results = models.run_quickly(input_feed)
        if results is None:
            results = models.run(checked_feeds(self._header, input_feed))
        return [results[self._positions[name]] for name in names] if names else results

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Array], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Another thread calls back with the results, `user_data`, and the text of any error."""
        feeds = checked_feeds(self._header, input_feed)

        def run() -> None:
            try:
                results, message = self.run(output_names, feeds, run_options), ""
            except Exception as error:
                results, message = [], str(error) or type(error).__name__
            try:
                callback(results, user_data, message)
            except Exception:  # a pool would hide it
                traceback.print_exc()

        _background().submit(run)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        if not isinstance(iobinding, IOBinding):
            raise InputError("run_with_iobinding needs a binding from this session's io_binding()")
        iobinding._run(partial(self.run, run_options=run_options))  # noqa: SLF001

    def get_inputs(self) -> list[NodeArg]:
        return node_args(self._header.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return self._outputs.copy()

    def get_overridable_initializers(self) -> list[NodeArg]:
        return node_args(self._header.defaults)

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata.of(self._header)

    def get_session_options(self) -> Any:
        """Without any, ONNX Runtime's defaults, in its own class if the program has loaded it."""
        if self._options is None:
            self._options = getattr(sys.modules.get("onnxruntime"), "SessionOptions", Options)()
        return self._options

    def get_providers(self) -> list[str]:
        return [_PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {_PROVIDER: {}}

    def set_providers(
        self,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
    ) -> None:
        """Warns if another device is preferred, as ONNX Runtime's CPU package does."""
        first = providers if isinstance(providers, str) else next(iter(providers or ()), _PROVIDER)
        name = first[0] if isinstance(first, tuple) else first
        # `get_available_providers()` starts with Azure's, which runs no ordinary op.
        if name not in (_PROVIDER, "AzureExecutionProvider"):
            warnings.warn(f"qcompile's sessions run on the CPU, not on {name!r}", stacklevel=2)

    def disable_fallback(self) -> None:
        """A session has no other provider to fall back to."""

    enable_fallback = disable_fallback


def _opened(source: str | bytes | os.PathLike[str], threads: int, native_code: bool) -> Models:
    model = source if isinstance(source, bytes) else existing_file(source)
    start = model if isinstance(model, bytes) else first_bytes(model)
    is_native = start.startswith(ARTIFACT_MAGIC)
    if isinstance(model, bytes):
        if is_native and native_code:
            return Stored(artifact.decode(memoryview(model), "the model"), threads)
    elif artifact.is_artifact(model) or (is_native and native_code):
        return Stored(artifact.read(model), threads)
    if is_native:
        name, cure = "the model", "pass native_code=True"
        if not isinstance(model, bytes):
            name, cure = repr(str(model)), "name it .qcm"
        raise InputError(f"{name} is not ONNX, but {kind_of(start)}. If you trust it, {cure}.")
    return Specialising(model, threads)
