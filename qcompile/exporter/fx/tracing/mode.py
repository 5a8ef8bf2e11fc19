"""The mode under which a model is traced: it stands in for native tensors and notes source
lines.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from qcompile.errors import UnsupportedError
from qcompile.exporter.fx import markers
from qcompile.exporter.fx.guards import Assumptions
from qcompile.exporter.fx.native import module_ops
from qcompile.exporter.fx.native.quantization import (
    Quantization,
    float_stand_in,
    native_name,
    scalar_parameters,
)
from qcompile.exporter.fx.native.range_parameters import like_aten
from qcompile.exporter.fx.restated.recurrent import CELL_OPS, RecurrentForms
from qcompile.exporter.fx.restated.symbolic_sizes import symbolic_form
from qcompile.exporter.fx.source_lines import place_in
from qcompile.exporter.fx.tracing.holders import is_a
from qcompile.exporter.fx.tracing.overwriting import Overwritten
from qcompile.exporter.fx.tracing.recording import Recording
from qcompile.torch_private import (
    FakeTensor,
    is_fake,
    is_wrapper_subclass,
    pytree,
    qualified_name,
    untraced,
    without_dispatch_modes,
)

_READS = {"item", "tolist", "__float__", "__int__", "__bool__", "__index__"}
_RESHAPES_IN_PLACE = {
    *("t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_"),
    *("resize_", "resize_as_", "as_strided_", "set_"),
}
_KEEPS_AXES = {"clone", "contiguous", "detach", "empty_like", "empty_quantized", "relu"}
_QSCHEMES = {
    "per_tensor": "per_tensor_affine",
    "per_channel": "per_channel_affine",
    "per_channel_float": "per_channel_affine_float_qparams",
}


class Tracing(TorchFunctionMode):
    def __init__(self, module_names: Mapping[int, str], *, records: bool = False) -> None:
        """With `records`, each call is marked in the graph, for validation to run it again."""
        super().__init__()
        self.assumptions, self.recording = Assumptions(), Recording() if records else None
        self.read: dict[int, torch.Tensor] = {}  # the real tensors that ops computed from
        self._from_inputs = WeakIdKeyDictionary()
        self._inputs: Sequence[Any] = ()
        self._depth, self._recurrent_forms = 0, RecurrentForms()
        self.natives = WeakIdKeyDictionary()
        self.read_into_python: list[torch.Tensor] = []
        self.stand_ins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # each with its original
        self.overwritten = Overwritten()
        self._module_names = module_names

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():  # `torch.cond` has Dynamo trace its branches
            return func(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name  # type: ignore[attr-defined]
        if (
            name in _READS
            and isinstance(args[0], torch.Tensor)
            and not isinstance(args[0], FakeTensor)
        ):
            self.read_into_python.append(args[0])
            with untraced():
                return func(*args)
        if name == "__set__" and func.__self__.__name__ == "data":  # type: ignore[attr-defined]
            raise UnsupportedError(
                "the model assigns to a tensor's .data; write into it with copy_"
            )
        given, name = (args, kwargs or {}), name.removesuffix(".default")
        self._refuse_new_shape(name.partition(".")[0], *given)
        args, kwargs = pytree.tree_map_only(torch.Tensor, self._traceable, given)
        self.overwritten.note(name.partition(".")[0], args, kwargs)
        call = partial(self._nested, name, func, args, kwargs)
        if self.recording and not self._depth:
            result = self.recording.call(name, func, given, call)
        else:
            result = call()
        self._note_flow(given, args[0] if name == "__setitem__" else result)
        self._note_source()
        return result

    def _nested(self, name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._depth += 1
        try:
            with self.assumptions.within(name.partition(".")[0]):
                return self._as_subclass_would(
                    self._call(name, func, args, kwargs), func, args, kwargs
                )
        finally:
            self._depth -= 1

    def _as_subclass_would(
        self, result: Any, func: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        """Autocast applies to the ops that a subclass runs, and not to the op that it was given."""
        originals = {
            id(stand_in): x for stand_in, x in self.stand_ins.values() if not x.is_quantized
        }
        if (
            not any(id(x) in originals for x in args)
            or not isinstance(result, FakeTensor)
            or not torch.is_autocast_enabled(result.device.type)
        ):
            return result
        with without_dispatch_modes(), result.fake_mode:
            fakes = (
                result.fake_mode.from_tensor(originals.get(id(x), x), static_shapes=True)
                if isinstance(x, torch.Tensor) and not is_fake(x)
                else x
                for x in args
            )
            dtype = func(*fakes, **kwargs).dtype
        return result.to(dtype)

    def _note_flow(self, given: Any, result: Any) -> None:
        made = [x for x in pytree.tree_leaves(result) if isinstance(x, torch.Tensor)]
        operands = (
            [x for x in pytree.tree_leaves(given) if isinstance(x, torch.Tensor)] if made else []
        )
        self.read |= {id(x): x for x in operands if not isinstance(x, FakeTensor)}
        if any(x in self._from_inputs for x in operands):
            self._note_dependents(made)

    def _refuse_new_shape(self, name: str, args: Any, kwargs: Any) -> None:
        if name not in _RESHAPES_IN_PLACE:
            return
        x = args[0]
        is_given = not is_fake(x) or any(x is each for each in self._inputs)
        if is_given and (name != "squeeze_" or x.squeeze(*args[1:], **kwargs).dim() != x.dim()):
            raise UnsupportedError(
                f"{name} would change the shape or the strides of an input or a buffer"
            )

    def note_inputs(self, inputs: Sequence[Any]) -> None:
        self._inputs = inputs
        self._note_dependents(inputs)

    def _note_dependents(self, tensors: Sequence[Any]) -> None:
        self._from_inputs.update((x, True) for x in tensors if isinstance(x, FakeTensor))

    def depends_on_inputs(self, value: Any) -> bool:
        is_tensor = is_a(value, torch.Tensor)
        return value in self._from_inputs if is_tensor else is_a(value, torch.SymInt)

    def _traceable(self, tensor: torch.Tensor) -> torch.Tensor:
        """A real native tensor or subclass enters the graph as a plain weight, with no values.

        Translation puts the original in that one's place.
        """
        if is_fake(tensor) or not (is_wrapper_subclass(tensor) or tensor.is_quantized):
            return tensor
        if id(tensor) not in self.stand_ins:
            with untraced():
                if is_wrapper_subclass(tensor):
                    stand_in = torch.empty(tensor.shape, dtype=tensor.dtype)
                else:
                    stand_in = self.marked(float_stand_in(tensor), Quantization.of(tensor))
            self.stand_ins[id(tensor)] = stand_in, tensor
        return self.stand_ins[id(tensor)][0]

    def marked(self, stand_in: torch.Tensor, info: Quantization) -> torch.Tensor:
        self.natives[stand_in] = info
        return stand_in

    def _call(self, name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if (native := native_name(func)) is not None:
            name = native
            if (form := module_ops.MODULE_OPS.get(name) or CELL_OPS.get(name)) is None:
                line, _ = place_in(inspect.currentframe(), self._module_names)
                raise UnsupportedError(f"the native op quantized::{name} ({line}) is not supported")
            with self:
                return form(*args, **kwargs)
        if form := self._recurrent_forms.find(name, args):
            with self:
                return form(*args, **kwargs)
        constructor = getattr(self, f"_new_{name.lstrip('_')}", None)
        if constructor is not None and not qualified_name(func).startswith(
            "quantized_decomposed::"
        ):
            return constructor(*args, **kwargs)
        tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        info: Quantization | None = next(
            (self.natives[x] for x in tensors if x in self.natives), None
        )
        func = symbolic_form(name, func, tensors)
        if info is None:
            return func(*args, **kwargs)
        if (answer := _answer(name, tensors[0], info)) is not None:
            return answer
        if name in module_ops.ACTIVATIONS:
            with self:
                return module_ops.ACTIVATIONS[name](*args, **kwargs)
        if name == "empty_quantized":
            func = _empty_quantized
        kwargs = {key: value for key, value in kwargs.items() if value is not info.dtype}
        result = func(*args, **kwargs)
        for x in pytree.tree_leaves(result):
            if (
                isinstance(x, torch.Tensor)
                and x.dtype == torch.float32
                and not any(x is t for t in tensors)
            ):
                self.natives[x] = info if name in _KEEPS_AXES else replace(info, axis=None)
        return result

    def _new_quantize_per_tensor(
        self, input: torch.Tensor, scale: Any, zero_point: Any, dtype: torch.dtype
    ) -> torch.Tensor:
        codes = markers.codes_dtype(dtype)
        return self.marked(
            markers.quantize(input, *scalar_parameters(scale, zero_point), None, codes),
            Quantization(dtype),
        )

    def _new_quantize_per_tensor_dynamic(
        self, input: torch.Tensor, dtype: torch.dtype, reduce_range: bool
    ) -> torch.Tensor:
        if dtype == torch.float16:
            return input.contiguous().half()
        return self._new_quantize_per_tensor(input, *like_aten(input, dtype, reduce_range), dtype)

    def _new_quantize_per_channel(
        self,
        input: torch.Tensor,
        scales: torch.Tensor,
        zero_points: torch.Tensor,
        axis: int,
        dtype: torch.dtype,
    ) -> torch.Tensor:
        result = markers.quantize(input, scales, zero_points, axis, markers.codes_dtype(dtype))
        return self.marked(result, Quantization.per_channel(dtype, zero_points, axis))

    def _new_make_per_tensor_quantized_tensor(
        self, input: torch.Tensor, scale: Any, zero_point: Any
    ) -> torch.Tensor:
        result = markers.native(input, *scalar_parameters(scale, zero_point), None)
        return self.marked(result, Quantization(markers.quantized_dtype(input.dtype)))

    def _new_make_per_channel_quantized_tensor(
        self, input: torch.Tensor, scale: torch.Tensor, zero_point: torch.Tensor, axis: int
    ) -> torch.Tensor:
        info = Quantization.per_channel(markers.quantized_dtype(input.dtype), zero_point, axis)
        return self.marked(markers.native(input, scale, zero_point, axis), info)

    def _new_empty_affine_quantized(
        self,
        size: Any,
        *,
        dtype: torch.dtype,
        scale: Any = 1.0,
        zero_point: Any = 0,
        **options: Any,
    ) -> torch.Tensor:
        codes = torch.empty(size, dtype=markers.codes_dtype(dtype), **options)
        return self._new_make_per_tensor_quantized_tensor(codes, scale, zero_point)

    def _new_empty_per_channel_affine_quantized(
        self,
        size: Any,
        *,
        dtype: torch.dtype,
        scales: Any,
        zero_points: Any,
        axis: int,
        **options: Any,
    ) -> torch.Tensor:
        codes = torch.empty(size, dtype=markers.codes_dtype(dtype), **options)
        return self._new_make_per_channel_quantized_tensor(codes, scales, zero_points, axis)

    def _note_source(self) -> None:
        proxy_mode = get_proxy_mode()
        place = None
        for node in reversed(proxy_mode.tracer.graph.nodes) if proxy_mode else ():
            if "qcompile" in node.meta.get("custom", {}):
                break
            place = place or place_in(inspect.currentframe(), self._module_names)
            node.meta["custom"] = {**node.meta.get("custom", {}), "qcompile": place}


def _answer(name: str, x: torch.Tensor, info: Quantization) -> Any:
    """The result of a function that looks inside a native tensor, or None for any other."""
    match name:
        case "dtype":
            return info.dtype
        case "is_quantized" | "is_floating_point":
            return name == "is_quantized"
        case "element_size" | "itemsize":
            return markers.codes_dtype(info.dtype).itemsize
        case "qscheme":
            if info.scheme != "per_tensor":
                info.known_axis()
            return getattr(torch, _QSCHEMES[info.scheme])
        case "dequantize":
            return markers.dequantize(x)
        case "int_repr":
            return markers.codes(x, markers.codes_dtype(info.dtype))
        case "q_scale" | "q_zero_point":
            return markers.parameters(x, None, False)[name != "q_scale"]
        case "q_per_channel_scales" | "q_per_channel_zero_points":
            floats = info.scheme == "per_channel_float"
            return markers.parameters(x, info.known_axis(), floats)[name.endswith("points")]
        case "q_per_channel_axis":
            return info.known_axis()
    return None


def _empty_quantized(
    size: Any, qtensor: torch.Tensor, *, memory_format: torch.memory_format | None = None, **_: Any
) -> torch.Tensor:
    return qtensor.new_empty(size).contiguous(
        memory_format=memory_format or torch.contiguous_format
    )
