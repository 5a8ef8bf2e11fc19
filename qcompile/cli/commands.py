"""What each command does."""

from __future__ import annotations

import math
import os
from argparse import Namespace
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from qcompile.cli import arrays, checkpoints, generating
from qcompile.cli.summary import summarise
from qcompile.errors import InputError
from qcompile.files import existing_file, refuse_replacing, replacing
from qcompile.report import format_table, printable
from qcompile.runtime import manifest
from qcompile.runtime.calls import threads
from qcompile.runtime.executable import Build
from qcompile.runtime.format import artifact
from qcompile.runtime.model import CompiledModel
from qcompile.runtime.timing import time_model
from qcompile.signature import Signature, TensorSpec
from qcompile.targets import find_targets

if TYPE_CHECKING:
    from qcompile.validation.verdict import Validation


class Outcome(NamedTuple):
    text: str
    data: dict[str, Any]
    status: int = 0


def _model(options: Namespace, given: arrays.Named) -> CompiledModel:
    limits, folder = dict(options.dim), getattr(options, "dump", None)
    if checkpoints.is_checkpoint(options.model):
        if limits or folder is not None:
            raise InputError("--dim and --dump are not for checkpoints")
        return checkpoints.decoder_of(options).model
    checkpoints.refuse_build_options(options)
    if artifact.is_artifact(options.model):
        model = CompiledModel(*artifact.read(options.model))
        if options.target or (limits and (given or options.command not in ("bench", "validate"))):
            raise InputError("a .qcm file's target and dimensions were set when it was compiled")
        if folder is not None:
            raise InputError("--dump needs the .onnx or .pt2 file; a .qcm holds no graph")
        names = [bound.name for bound in model.entry.signature.bounds]
        if unknown := set(limits) - set(names):
            raise InputError(
                f"the model has no dimension {min(unknown)!r}; its symbolic ones are {names}"
            )
        return model

    from qcompile import api
    from qcompile.dump import Dump
    from qcompile.exporter import facts

    if api.is_onnx(options.model):
        captured = api.capture(options.model, None, limits)
    else:
        captured = facts.bounded(api.capture(options.model, None), limits)
    if given:
        captured = facts.tuned_for(captured, arrays.arguments(captured.signature, given))
    dump = None if folder is None else Dump()
    model = api.compile_captured(captured, find_targets(options.target or "cpu"), dump)
    if dump:
        dump.write(Path(options.dump))
    return model


def _model_and_inputs(options: Namespace) -> tuple[CompiledModel, tuple[Any, ...]]:
    given = arrays.read_arrays(options.inputs)
    model = _model(options, given)
    if not options.inputs and options.command != "run":
        given = arrays.made_up(model.entry.signature, dict(options.dim))
    return model, arrays.arguments(model.entry.signature, given)


def _refuse_overwriting(output: str, *sources: str) -> None:
    """Before any long work. A file that is read later, such as external data, is spared too."""
    for source in sources:
        (checkpoints.files_of if checkpoints.is_checkpoint(source) else existing_file)(source)
    refuse_replacing(output)
    if not os.path.isdir(Path(output).parent):
        raise InputError(f"cannot write {output!r}: there is no such folder")


def _targets(model: CompiledModel) -> list[str]:
    return [build.program.target.name for build in model.entry.builds]


def compile_(options: Namespace) -> Outcome:
    is_checkpoint = checkpoints.is_checkpoint(options.model)
    if not is_checkpoint and artifact.is_artifact(options.model):
        raise InputError(f"{options.model!r} is compiled already")
    name = checkpoints.artifact_name(options.model) if is_checkpoint else Path(options.model).stem
    output = options.output or f"{name}.qcm"
    _refuse_overwriting(output, options.model, *options.inputs)
    model = _model(options, arrays.read_arrays(options.inputs))
    model.save(output)
    size, kernels, targets = os.path.getsize(output), len(model.report.kernels), _targets(model)
    return Outcome(
        printable(f"wrote {output}: {size:,} bytes, {kernels} kernels for {', '.join(targets)}"),
        {
            "output": output,
            "bytes": size,
            "target": model.target,
            "targets": targets,
            "kernels": kernels,
        },
    )


def run(options: Namespace) -> Outcome:
    if options.output:
        _refuse_overwriting(options.output, options.model, *options.inputs)
    model, inputs = _model_and_inputs(options)
    results = arrays.results(model.entry.signature, model(*inputs))
    if options.output:
        arrays.write_arrays(options.output, results)
    lines, described = [], list[dict[str, Any]]()
    for name, array in results:
        lines.append(printable(f"{name}: {array.dtype.name}{list(array.shape)}"))
        described.append({"name": name, "dtype": array.dtype.name, "shape": array.shape})
        if not options.output:
            lines.append(np.array2string(array, threshold=200))
            described[-1]["values"] = _json_numbers(array) if options.json else None
    return Outcome("\n".join(lines), {"outputs": described, "output": options.output})


def _json_numbers(array: Any) -> Any:
    """JSON has no NaN and no infinity, so those are null."""
    if "float" not in array.dtype.name:
        return array.tolist()
    wide = array.astype(float)
    return np.where(np.isfinite(wide), wide.astype(object), np.array(None)).tolist()


def _validation(
    options: Namespace, output: str | None
) -> tuple[CompiledModel, tuple[Any, ...], Validation]:
    is_checkpoint = checkpoints.is_checkpoint(options.reference or options.model)
    if options.reference is None and not is_checkpoint and artifact.is_artifact(options.model):
        raise InputError("a .qcm file needs --reference, the model that it was compiled from")
    if output:
        _refuse_overwriting(
            output,
            options.model,
            *filter(None, (options.reference, options.float_model)),
            *options.inputs,
        )
    if is_checkpoint:
        if options.command != "validate":
            raise InputError("--html is not for checkpoints")
        tokens = [array for _, array in arrays.read_arrays(options.inputs)]
        decoder, result = checkpoints.validation(options, tokens)
        return decoder.model, (), result
    model, inputs = _model_and_inputs(options)

    from qcompile.validation import check

    return (
        model,
        inputs,
        check.validate(
            model, options.reference or options.model, inputs, float_model=options.float_model
        ),
    )


def validate(options: Namespace) -> Outcome:
    *_, result = _validation(options, options.reproducer)
    if options.reproducer and result.has_reproducer:
        result.save(options.reproducer)
    layers = [
        {key: None if x in (math.inf, -math.inf) else x for key, x in asdict(layer).items()}
        for layer in result.layers
    ]
    data = {
        "ok": result.ok,
        "headline": result.headline,
        "method": result.method,
        "differences": result.differences,
        "notes": result.notes,
        "layers": layers,
    }
    return Outcome(str(result), data, int(not result.ok))


def _write_page(options: Namespace) -> CompiledModel:
    model, inputs, result = _validation(options, options.html)

    from qcompile import api
    from qcompile.cli import page

    graph = (model.source.captured or api.capture(options.reference, None)).graph
    text = page.render(
        Path(options.model).name, graph, model.report, time_model(model, inputs, 0.5), result
    )
    with replacing(options.html) as file:
        file.write(text.encode())
    return model


def explain(options: Namespace) -> Outcome:
    model = (
        _write_page(options)
        if options.html
        else _model(options, arrays.read_arrays(options.inputs))
    )
    program, signature = model.entry.program, model.entry.signature
    features = ", ".join([program.target.machine, *program.target.flags])
    weights = program.weight_bytes
    among = f", of {', '.join(_targets(model))}" * (len(model.entry.builds) > 1)
    parts = [
        f"target: {program.target.name} ({features}){among}\nweights: {weights:,} bytes",
        *_interface_tables(signature),
        str(model.report),
    ]
    described = manifest.describe(signature, Build(program, model.report))
    described["signature"].get("decoding", {}).pop("tokenizer", None)
    data = {key: described[key] for key in ("target", "signature", "report")}
    return Outcome(
        "\n\n".join(filter(None, parts)),
        data | {"weight_bytes": weights, "targets": _targets(model)},
    )


def _interface_tables(signature: Signature) -> list[str]:
    meanings = {
        x.tensor: f"scale {x.scales[0]:.9g}, zero point {x.zero_points[0]}"
        if x.axis is None
        else f"per channel on axis {x.axis}"
        for x in signature.parameters
    }
    tensors = [
        (
            role,
            spec.name,
            f"{spec.dtype}[{', '.join(map(str, spec.shape))}]",
            meanings.get(spec.name, ""),
        )
        for role, specs in (
            ("input", signature.inputs),
            ("state", signature.state),
            ("output", signature.outputs),
        )
        for spec in specs
        if isinstance(spec, TensorSpec)
    ]
    bounds = [
        ["-" if x is None else str(x) for x in asdict(bound).values()] for bound in signature.bounds
    ]
    return [
        format_table(("role", "name", "type", "parameters"), tensors),
        format_table(("dimension", "least", "greatest", "tuned for"), bounds),
    ]


def bench(options: Namespace) -> Outcome:
    model, inputs = _model_and_inputs(options)
    timing = time_model(model, inputs, options.seconds)
    kernels = list(zip(model.report.kernels, timing.kernels, strict=True))
    whole, count = sum(timing.kernels) or 1, threads.pool()[-1]
    rows = [
        (f"{s * 1e3:.4f}", f"{s / whole:.1%}", k.label, k.place, k.result, k.schedule)
        for k, s in kernels
    ]
    summary = summarise(model.report.kernels, timing.kernels)
    table = format_table(("ms", "share", "kernel", "layer", "result", "schedule"), rows)
    total = f"{timing.call * 1e3:.4g} ms a call: the median of {timing.calls:,}, on {count} threads"
    text = "\n\n".join(filter(None, (str(summary), table, total)))
    data = {
        "seconds": timing.call,
        "calls": timing.calls,
        "threads": count,
        "summary": asdict(summary),
        "kernels": [asdict(kernel) | {"seconds": seconds} for kernel, seconds in kernels],
    }
    return Outcome(text, data)


def generate(options: Namespace) -> Outcome:
    return Outcome("", generating.generate(options))


COMMANDS: dict[str, Callable[[Namespace], Outcome]] = {
    "compile": compile_,
    "run": run,
    "validate": validate,
    "explain": explain,
    "bench": bench,
    "generate": generate,
}
