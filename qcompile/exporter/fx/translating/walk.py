"""Walks an FX graph and translates each op, through torch's decompositions where need be."""

from __future__ import annotations

import operator
from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any

import torch

from qcompile.errors import UnsupportedError
from qcompile.exporter.captured import MOST_AXES, MOST_NODES, SourceCall
from qcompile.exporter.fx import aten, markers, registry  # noqa: F401  (aten registers the translators)
from qcompile.exporter.fx.guards import Assumptions, requiring_choices
from qcompile.exporter.fx.native.value import Native, Value, codes_of, moved
from qcompile.exporter.fx.restated.complex_numbers import has_complex, real_form
from qcompile.exporter.fx.restated.decompositions import decompositions, op_name
from qcompile.exporter.fx.restated.recurrent import RecurrentForms
from qcompile.exporter.fx.sizes import TorchSizes
from qcompile.exporter.fx.source_lines import place_of
from qcompile.exporter.fx.tensors import dtype_of, require_plain
from qcompile.exporter.fx.translating import control_flow
from qcompile.exporter.fx.translating.aliasing import Storage, View
from qcompile.exporter.fx.translating.constant_ops import or_evaluated
from qcompile.exporter.fx.translating.recorder import Arguments, Recorder
from qcompile.exporter.fx.translating.scalars import require_fitting
from qcompile.exporter.fx.translating.subclasses import (
    PUBLIC_FORMS,
    Wrapper,
    example_of,
    plain_pairs,
    stored_constant,
    wrapped,
)
from qcompile.ir import build, ops
from qcompile.ir.graph import Node, Origin, coming_from, current_origin
from qcompile.ir.types import I32, GraphError, TensorType
from qcompile.torch_private import (
    OpOverload,
    can_decompose,
    detect_fake_mode,
    enable_python_dispatcher,
    overload_name,
    pytree,
    schema_of,
    storage_identity,
)

_MOST_NESTED_DECOMPOSITIONS = 16
_SYMBOLIC = (torch.SymInt, torch.SymBool, torch.SymFloat)
# Wrappers around a subgraph, with the position of the subgraph among their arguments.
_WRAPPERS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}
_VIEWS_IF_THEY_CAN = {"reshape", "reshape_as", "flatten", "ravel", "contiguous", "to"}
_PURE_NAMES = {"normal": "normal_functional"}
_MAY_RETURN_OPERAND = {"dropout", "feature_dropout", "type_as"}


class Unknown(Storage):
    """The result of an op that could not be translated, if nothing is known even of its type."""

    def __init__(self) -> None:
        pass

    def read(self) -> Value:
        raise _UnknownOperandError


class _UnknownOperandError(Exception):
    pass


class Translation:
    """Values are `Storage`s for tensors. Symbolic numbers stay torch's until an op needs them."""

    def __init__(self, assumptions: Assumptions | None = None) -> None:
        self.sizes, self._assumptions = TorchSizes(), assumptions or Assumptions()
        self.eager_faults: list[str] = []
        self.joined: list[tuple[Node, Node]] = []
        self.calls: list[SourceCall] = []
        # The model's own inputs and weights, whose shapes and strides a call cannot change.
        self.given: Container[Any] = ()
        self.layout_matters = False  # whether a write went through what may or may not be a view
        self.values: dict[torch.fx.Node, Any] = {}
        self.problems: dict[torch.fx.Node, tuple[Origin, str]] = {}
        self.skipped: set[torch.fx.Node] = set()
        self._recorded: dict[int, tuple[tuple[Value, ...], int]] = {}
        self._depth = 0

    def run(self, module: torch.fx.GraphModule, operands: Sequence[Any]) -> list[Any]:
        if len(module.graph.nodes) > MOST_NODES:
            raise UnsupportedError(f"the graph has more than {MOST_NODES:,} nodes")
        placeholders = module.graph.find_nodes(op="placeholder")
        self.values.update(zip(placeholders, operands, strict=True))
        for node in module.graph.nodes:
            if node.op in ("placeholder", "output"):
                continue
            location, layer = place_of(node)
            # Within a branch, PyTorch keeps no source lines.
            outer = current_origin()
            origin = Origin(
                f"{len(self.values)}:{node.name}",
                op_name(node.target),
                location or outer.location,
                layer or outer.module,
            )
            try:
                with coming_from(origin):
                    self.values[node] = self._node(module, node)
            except (UnsupportedError, GraphError) as error:
                self.problems[node] = origin, str(error)
                self.values[node] = self._placeholder_for(node)
            except _UnknownOperandError:
                self.skipped.add(node)
                self.values[node] = self._placeholder_for(node)
        returned = module.graph.output_node().args[0]
        return list(torch.fx.map_arg(pytree.tree_leaves(returned), self.values.__getitem__))

    def _placeholder_for(self, node: torch.fx.Node) -> Any:
        """Lets the walk go on, so that one error can list every unsupported op."""
        operands = pytree.tree_leaves([self.values[x] for x in node.all_input_nodes])
        may_be_native = op_name(node.target) != "dequantize" and any(
            isinstance(x, Unknown) or (isinstance(x, Storage) and isinstance(x.read(), Native))
            for x in operands
        )

        def stand_in(example: torch.Tensor) -> Storage:
            makes_native = may_be_native or "quantize_" in op_name(node.target)
            if makes_native and example.dtype == torch.float32:
                return Unknown()
            try:
                require_plain(example)
                shape = tuple(map(self.sizes.declare, example.shape))
                return Storage(ops.Input(-1, TensorType(dtype_of(example.dtype), shape))())
            except UnsupportedError:
                return Unknown()

        example = node.meta.get("val")
        return (
            Unknown() if example is None else pytree.tree_map_only(torch.Tensor, stand_in, example)
        )

    def _node(self, module: torch.fx.GraphModule, node: torch.fx.Node) -> Any:
        if node.op == "get_attr":
            attribute = operator.attrgetter(str(node.target))(module)
            is_tensor = isinstance(attribute, torch.Tensor)
            return stored_constant(attribute) if is_tensor else attribute
        args: Any
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), self.values.__getitem__)
        result = node.meta.get("val")
        if node.target is markers.record:
            # Validation cannot give eager a complex operand, or a view of a subclass.
            is_complex = has_complex([x.meta.get("val") for x in node.all_input_nodes])
            if any(isinstance(x, Wrapper) for x in args[0]):
                self._recorded[args[1]] = (), -1
                return None
            if is_complex and args[1] not in self._recorded:
                self._recorded[args[1]] = (), -1
            return self._record(*args)
        if node.target is operator.getitem:
            return args[0] if isinstance(args[0], Unknown) else args[0][args[1]]
        if isinstance(result, (*_SYMBOLIC, int, float)) and op_name(node.target) not in (
            "item",
            "_local_scalar_dense",
        ):
            return result
        position = _WRAPPERS.get(op_name(node.target))
        if position is not None and not (position == 4 and args[2]):
            return self.run(args[position], args[position + 1 :])
        if node.target is torch.ops.higher_order.cond and isinstance(args[0], bool):
            return self.run(args[2 - args[0]], args[3])
        if not isinstance(node.target, OpOverload):
            if (nested := control_flow.OPS.get(op_name(node.target))) is None or kwargs:
                raise UnsupportedError("calls outside ATen are not supported")
            values = nested(control_flow.Control(self.sizes, self._region), *args)
            conformed = (self._conformed(*pair) for pair in zip(values, result, strict=True))  # type: ignore[arg-type]
            return [Storage(x) if isinstance(x, Node) else x for x in conformed]
        examples = torch.fx.map_arg((node.args, node.kwargs), lambda x: x.meta.get("val"))
        if not any(isinstance(x, Unknown | Wrapper) for x in pytree.tree_leaves(args)):
            require_fitting(node.target, examples, result, self.sizes)
        return self.apply(node.target, (args, kwargs), examples, result)

    def _record(self, tensors: Sequence[Storage], number: int) -> None:
        """The first mark of a call has its operands, and the second its results."""
        values, faults = tuple(x.read() for x in tensors), len(self.eager_faults)
        if number not in self._recorded:
            self._recorded[number] = values, faults
        elif self._recorded[number][1] == faults:  # otherwise eager is no reference for it
            self.calls.append(
                SourceCall(current_origin(), number, self._recorded[number][0], values)
            )

    def _region(self, module: torch.fx.GraphModule, operands: Sequence[Any]) -> list[Any]:
        failed = len(self.problems) + len(self.skipped)
        values = self.run(module, operands)
        if len(self.problems) + len(self.skipped) > failed:
            raise _UnknownOperandError
        return values

    @or_evaluated
    def apply(self, op: OpOverload, given: Arguments, examples: Arguments, result: Any) -> Any:
        leaves = pytree.tree_leaves(given)
        if any(isinstance(x, Wrapper) for x in leaves):
            if schema_of(op).is_mutable:
                raise UnsupportedError("a tensor subclass cannot be written to")
            return self._replay(PUBLIC_FORMS.get(op, op), given, examples, result)
        if schema_of(op).is_mutable:
            return self._apply_in_place(op, given, examples, result)
        if has_complex((examples, result)):
            if self.given == ():  # the backend's trial: no complex tensor may cross between parts
                raise UnsupportedError("complex tensors compile only through qcompile.compile")
            if form := real_form(op, examples[0], result):
                return self._replay(form, given, examples, result)
        native = any(isinstance(x, Storage) and isinstance(x.read(), Native) for x in leaves)
        translator = registry.find(op, native=native)
        call = registry.Call(
            op, tuple(examples[0]), result, self.sizes, self.eager_faults, self.joined
        )
        if translator is None or (translator.when and not translator.when(call)):
            return self._decompose(op, given, examples, result, native=native)
        for example in pytree.tree_leaves(result):
            if isinstance(example, torch.Tensor):
                require_plain(example)
                if example.dim() > MOST_AXES:
                    raise UnsupportedError(f"a tensor may have at most {MOST_AXES} axes")

        def translated() -> Any:
            if call.name == "_assert_scalar":
                return translator.run(call)
            args, kwargs = _by_position(op, *pytree.tree_map(self._operand, given))
            values = translator(call, *args, **kwargs)
            if isinstance(values, list | tuple):
                return [self._conformed(*pair) for pair in zip(values, result, strict=True)]
            return self._conformed(values, result)

        values = translated()
        if native and call.name == "index" and codes_of(values).dtype == I32:
            self.eager_faults.append("eager indexes qint32 tensors through float32")
        returns = schema_of(op).returns
        may_alias = (returns and returns[0].alias_info) or call.name in _MAY_RETURN_OPERAND

        def stored(value: Any, replay: Callable[[], Value]) -> Any:
            if not isinstance(value, Node | Native):
                return value
            if not may_alias:
                return Storage(value)
            return View(value, given[0][0], replay, partial(self._is_view, op, examples))

        if isinstance(values, list):
            return [stored(v, lambda at=at: translated()[at]) for at, v in enumerate(values)]  # type: ignore[misc]
        return stored(values, translated)

    def _is_view(self, op: OpOverload, examples: Arguments) -> bool:
        self.layout_matters |= op_name(op) in _VIEWS_IF_THEY_CAN
        return _shares_memory(op, examples)

    def _operand(self, value: Any) -> Any:
        if isinstance(value, Storage):
            return value.read()
        if isinstance(value, torch.SymFloat) and (whole := self.sizes.whole(value)) is not None:
            return whole
        if isinstance(value, torch.SymFloat | torch.SymBool):
            raise UnsupportedError("a Python float or bool must not change between calls")
        return self.sizes.dim(value) if isinstance(value, torch.SymInt) else value

    def _conformed(self, value: Any, example: Any) -> Any:
        """Gives the result torch's form of each size, which the ops after it will use."""
        if isinstance(example, torch.SymInt):
            self.sizes.settled(example, value)
            return example
        if value is None and isinstance(example, torch.Tensor):
            return Unknown()
        if not isinstance(value, Node | Native):
            return value
        shape = list(map(self.sizes.settled, example.shape, codes_of(value).shape))
        shape += [2] * example.is_complex()
        return moved(value, lambda codes: build.reshape(codes, shape))

    def _apply_in_place(
        self, op: OpOverload, given: Arguments, examples: Arguments, result: Any
    ) -> Storage:
        name = op.overloadpacket.__name__
        name = name.replace("__i", "__") if name.startswith("__i") else name.removesuffix("_")
        written = [x for x in schema_of(op).arguments if x.alias_info and x.alias_info.is_write]
        packet = getattr(getattr(torch.ops, op.namespace), _PURE_NAMES.get(name, name), None)
        pure = getattr(packet, overload_name(op), None) or getattr(
            packet, "p" if name == "bernoulli" else "int", None
        )
        if (
            pure is None
            or pure is op
            or not isinstance(given[0][0], Storage)
            or [x.name for x in written] != [schema_of(op).arguments[0].name]
        ):
            raise UnsupportedError("this way of writing to a tensor is not supported")
        target: Storage = given[0][0]
        outcome: Storage = self.apply(pure, given, examples, result)
        if torch.Tag.inplace_view in op.tags:
            is_idle = name == "detach" or (
                name == "squeeze"
                and codes_of(outcome.read()).shape == codes_of(target.read()).shape
            )
            if target in self.given and not is_idle:
                raise UnsupportedError(
                    "it would change the shape or the strides of an input or a buffer"
                )
            return outcome
        old, new = target.read(), outcome.read()
        if isinstance(old, Native) != isinstance(new, Native):
            raise UnsupportedError("it would change whether the tensor is quantized")
        if isinstance(old, Node) and isinstance(new, Node):
            new = build.cast(new, old.dtype)
        target.write(new)
        return target

    def _decompose(
        self,
        op: OpOverload,
        given: Arguments,
        examples: Arguments,
        result: Any,
        *,
        native: bool,
    ) -> Any:
        decomposition = decompositions().get(op)
        if form := RecurrentForms().find(op_name(op), ()):
            decomposition = form
        elif can_decompose(op):
            decomposition = op.decompose
        elif native and registry.find(op, native=False) is not None:
            decomposition = None
        if decomposition is None:
            raise UnsupportedError(
                "not supported on quantized tensors" if native else "not supported"
            )
        return self._replay(decomposition, given, examples, result)

    def _replay(
        self, decomposition: Callable[..., Any], given: Arguments, examples: Arguments, result: Any
    ) -> Any:
        if self._depth >= _MOST_NESTED_DECOMPOSITIONS:
            raise UnsupportedError("not supported")
        fake_mode = detect_fake_mode(pytree.tree_leaves((examples, result)))
        assert fake_mode is not None
        (leaves, spec), values = pytree.tree_flatten(examples), pytree.tree_leaves(given)
        leaves = [example_of(*pair, fake_mode) for pair in zip(leaves, values, strict=True)]
        holders: dict[int, Any] = {}
        for at, (leaf, value) in enumerate(zip(leaves, values, strict=True)):
            if isinstance(value, Storage) and holders.setdefault(id(leaf), value) is not value:
                leaves[at] = leaf.detach()  # the recorder tells tensors apart by their examples
        args, kwargs = pytree.tree_unflatten(leaves, spec)
        args = [list(x) if isinstance(x, list) else x for x in args]  # FX's lists are immutable
        recorder = Recorder(
            self.apply,
            [x for pair in zip(leaves, values, strict=True) for x in plain_pairs(*pair)],
            self._assumptions,
        )
        self._depth += 1
        try:
            choices = requiring_choices(leaves, self.sizes)
            with choices, torch.no_grad(), fake_mode, enable_python_dispatcher(), recorder:
                outputs = decomposition(*args, **kwargs)
        except UnsupportedError as error:
            raise UnsupportedError(
                str(error).split(" (it uses ")[0] + f" (it uses {recorder.last})"
            ) from None
        except (RuntimeError, AssertionError, TypeError, ValueError, IndexError) as error:
            cause = str(error).partition("\n")[0] or type(error).__name__
            raise UnsupportedError(f"not supported ({cause})") from None
        finally:
            self._depth -= 1
        if outputs is NotImplemented:
            raise UnsupportedError("not supported with these arguments")
        values = pytree.tree_map_only(
            torch.Tensor, lambda x: wrapped(x, recorder.storage_of), outputs
        )
        for storage, example in zip(
            pytree.tree_leaves(values), pytree.tree_leaves(result), strict=False
        ):
            if isinstance(storage, Storage) and isinstance(example, torch.Tensor):
                list(map(self.sizes.settled, example.shape, codes_of(storage.read()).shape))
        return values


def _by_position(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Arguments:
    """Translators see only keyword-only arguments by keyword."""
    args, kwargs = list(args), dict(kwargs)
    positional = [argument for argument in schema_of(op).arguments if not argument.kwarg_only]
    while any(argument.name in kwargs for argument in positional[len(args) :]):
        argument = positional[len(args)]
        args.append(kwargs.pop(argument.name, argument.default_value))
    return args, kwargs


def _shares_memory(op: OpOverload, examples: Arguments) -> bool:
    operand = examples[0][0]
    with operand.fake_mode:
        first = pytree.tree_leaves(op(*examples[0], **examples[1]))[0]
    return bool(storage_identity(first) == storage_identity(operand))
