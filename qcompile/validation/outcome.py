"""Runs a model once, records all that it did, and then undoes that."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from qcompile.exporter.fx.examples import with_dicts_like, with_plain_dicts
from qcompile.exporter.fx.tensors import tensor_of
from qcompile.exporter.fx.tracing.bindings import Bindings
from qcompile.ir.types import Array
from qcompile.torch_private import buffers_of, is_wrapper_subclass, pytree
from qcompile.validation.compare import differences, leaves


@dataclass(frozen=True)
class Outcome:
    output: Any
    tensors: dict[str, Any]  # each input and buffer afterwards, by a phrase that names it
    changed: frozenset[str]

    def arrays(self, written: Collection[str]) -> dict[str, Array]:
        """The numbers that it gave, and those that it left in these tensors."""
        parts = {f"after the call, {x}": self.tensors[x] for x in written if x in self.tensors}
        found = (x for pair in {"output": self.output, **parts}.items() for x in leaves(*pair))
        return {name: np.asarray(x) for name, x in found if isinstance(x, np.ndarray | int | float)}


def map_inputs(function: Callable[[Any], Any], inputs: tuple[Any, ...]) -> Any:
    """Also within a tokenizer's output."""
    return with_dicts_like(inputs, pytree.tree_map(function, with_plain_dicts(inputs)))


def _copy(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy("K")
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def _differ(a: Any, b: Any) -> bool:
    return any(differences("", a, b))


def _assign(target: torch.Tensor, value: torch.Tensor) -> None:
    if _differ(target, value):
        with torch.no_grad():
            (target if target.shape == value.shape else target.resize_(value.shape)).copy_(value)


class Sandbox:
    """Every run starts from the caller's inputs and the reference's buffers as they are now."""

    def __init__(self, inputs: Sequence[Any], reference: Any) -> None:
        self.inputs = tuple(inputs)
        owner = getattr(reference, "__self__", reference)
        modules = list(owner.named_modules()) if isinstance(owner, torch.nn.Module) else ()
        self._tables = [(f"{name}." * bool(name), buffers_of(module)) for name, module in modules]
        self._source = reference
        self._attributes = {
            f"{path}.{name}".lstrip("."): x
            for path, module in modules
            for name, x in vars(module).items()
            if isinstance(x, torch.Tensor)
        }
        self._buffers = self._named_buffers()

    def _named_buffers(self) -> dict[str, torch.Tensor]:
        return {
            prefix + name: buffer
            for prefix, table in self._tables
            for name, buffer in table.items()
            if buffer is not None and not is_wrapper_subclass(buffer)
        }

    def beside_buffers(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """What else a compiled model changes: the reference's attributes, where it has them."""
        return {
            name: self._attributes.get(name, x)
            for name, x in state.items()
            if not self._tables or name in self._attributes
        }

    def run(self, model: Callable[..., Any], state: Mapping[str, Any]) -> Outcome:
        """`state` are the tensors that the model writes to, if those may not be the reference's."""
        own = {name: tensor_of(x) if isinstance(x, np.ndarray) else x for name, x in state.items()}
        inputs = map_inputs(_copy, self.inputs)
        with torch.no_grad(), self._restored([*own.values(), *self._buffers.values()]) as bindings:
            for name, tensor in own.items():
                twin = self._buffers.get(name)
                if twin is not None and (twin.dtype, twin.shape) == (tensor.dtype, tensor.shape):
                    _assign(tensor, twin)
            before = self._record(inputs, own)
            # A result may be a view of a buffer that is about to be restored.
            output = pytree.tree_map_only(
                torch.Tensor, lambda x: x if x.is_quantized else x.clone(), model(*inputs)
            )
            rebound = {
                id(x.old): x.new for x in bindings.changes() if isinstance(x.new, torch.Tensor)
            }
            after = self._record(inputs, {name: rebound.get(id(x), x) for name, x in own.items()})
        return Outcome(
            output, after, frozenset(x for x in after if _differ(after[x], before.get(x)))
        )

    def _record(self, inputs: Sequence[Any], own: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        named = {
            f"input{pytree.keystr(path)}": x
            for path, x in pytree.tree_leaves_with_path(with_plain_dicts(inputs))
        }
        named |= {f"buffer {name!r}": x for name, x in {**self._named_buffers(), **own}.items()}
        return {name: _copy(x) for name, x in named.items()}

    @contextmanager
    def _restored(self, tensors: list[torch.Tensor]) -> Iterator[Bindings]:
        saved, bindings = [(x, _copy(x)) for x in tensors], Bindings({"": self._source})
        try:
            yield bindings
        finally:
            bindings.restore()
            for tensor, value in saved:
                _assign(tensor, value)


def compare(actual: Outcome, expected: Outcome) -> list[str]:
    """Bit for bit."""
    found = list(differences("output", actual.output, expected.output))
    for name in sorted(
        (actual.changed | expected.changed) & actual.tensors.keys() & expected.tensors.keys()
    ):
        found += differences(
            f"after the call, {name}", actual.tensors[name], expected.tensors[name]
        )
    return found


def compare_writes(actual: Outcome, expected: Outcome, writers: Mapping[str, str]) -> list[str]:
    """Which tensors changed at all. `writers` names the op that last writes to each."""
    missed = (x for x in sorted(expected.changed - actual.changed))
    stray = (x for x in sorted(actual.changed - expected.changed) if x in expected.tensors)
    return [
        *(
            f"{writers.get(x, 'the reference')} changes {x}, but the compiled model does not"
            for x in missed
        ),
        *(f"the compiled model changes {x}, but the reference does not" for x in stray),
    ]
