"""One self-contained HTML page that explains a compiled model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from importlib import resources
from string import Template

from qcompile.cli.summary import Advice, Group, layer_of, summarise
from qcompile.ir.graph import Graph, Node
from qcompile.report import Report, printable
from qcompile.runtime.timing import Timing
from qcompile.validation.results import Results
from qcompile.validation.verdict import Validation

_ROW, _LANE, _MOST_LANES = 24, 9, 8
_MOST_NOISY, _MOST_LISTED = 5, 4


@dataclass(frozen=True)
class _Row:
    result: str
    operands: Sequence[int]
    cells: Sequence[str]
    style: str = ""  # if it is not that of the result


def _text(text: object) -> str:
    return escape(printable(str(text)))


def _cell(text: object, style: str = "", hint: str = "") -> str:
    return f'<td class="{style}" title="{_text(hint or text)}">{_text(text)}</td>'


def _bar(label: str, share: float, style: str = "") -> str:
    width = f"--share:{100 * min(max(share, 0), 1):.1f}%"
    return f'<td class="bar {style}" style="{width}">{_text(label)}</td>'


def _kind(result: str) -> str:
    return "float" if "float" in result.partition("[")[0] else "integer"


def _drawing(rows: Sequence[_Row]) -> str:
    """A dot for each row. An edge that skips rows takes the nearest lane that is free."""
    shapes, busy_until = [], [-1] * _MOST_LANES
    x = _LANE * (_MOST_LANES + 1)
    for start, end in sorted(
        ((a, b) for b, row in enumerate(rows) for a in row.operands), key=lambda e: (e[0], e[1])
    ):
        top, bottom, path = (start + 0.5) * _ROW, (end + 0.5) * _ROW, ""
        if end > start + 1:
            lane = next(
                (at for at, until in enumerate(busy_until) if until <= start), _MOST_LANES - 1
            )
            busy_until[lane], side = max(end, busy_until[lane]), x - _LANE * (lane + 1)
            path = f"Q{side} {top} {side} {top + 9}V{bottom - 9}Q{side} {bottom} "
        shapes.append(
            f'<path class="{_kind(rows[start].result)}" d="M{x} {top}{path or "L"}{x} {bottom}"/>'
        )
    shapes += (
        f'<circle class="{row.style or _kind(row.result)}" '
        f'cx="{x}" cy="{(at + 0.5) * _ROW}" r="4"/>'
        for at, row in enumerate(rows)
    )
    size = f'width="{x + _LANE}" height="{len(rows) * _ROW}"'
    return f'<svg {size} aria-hidden="true">{"".join(shapes)}</svg>'


def _graph(headings: dict[str, int], rows: Sequence[_Row]) -> str:
    head = "".join(f'<th style="width:{width}%">{name}</th>' for name, width in headings.items())
    body = "\n".join(
        f'<tr class="{row.style or _kind(row.result)}">{"".join(row.cells)}</tr>' for row in rows
    )
    table = f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
    return f'<div class="graph">{_drawing(rows)}{table}</div>'


def _before(graph: Graph) -> list[_Row]:
    """A row for each input, and for each source op that depends on one."""
    results, rows = Results(graph), list[_Row]()
    sources: dict[Node, set[int]] = {}
    for node in dict.fromkeys([*graph.inputs, *graph.nodes]):
        sources[node] = set().union(*(sources[operand] for operand in node.inputs))
        if node in graph.inputs or (node in results.keys and node in results.computed):
            origin = node.origin
            cells = (
                _cell(origin.op or "input"),
                _cell(origin.module or origin.location, "path"),
                _cell(node.type),
            )
            rows.append(_Row(str(node.type), sorted(sources[node]), cells))
            sources[node] = {len(rows) - 1}
    return rows


def _after(report: Report, timing: Timing, validation: Validation) -> list[_Row]:
    layers = {layer.name: layer for layer in validation.layers}
    slowest, rows = max(timing.kernels, default=0) or 1, []
    for kernel, seconds in zip(report.kernels, timing.kernels, strict=True):
        layer = next((layers[name] for name in reversed(kernel.sources) if name in layers), None)
        errors = [_cell("")] * 3
        if layer is not None:
            errors = [
                _cell("")
                if snr is None
                else _bar("exact" if math.isinf(snr) else f"{snr:.0f} dB", 1 - snr / 60, "noise")
                for snr in (layer.snr, layer.float_snr)
            ]
            errors.append(_cell("" if layer.clipped is None else f"{layer.clipped:.2%}", "number"))
        cells = [
            _cell(kernel.label, hint=kernel.name),
            _cell(layer_of(kernel.place), "path", kernel.place),
            _cell(kernel.result),
            _cell(kernel.schedule),
        ]
        rows.append(
            _Row(
                kernel.result,
                kernel.operands,
                [*cells, _bar(f"{seconds * 1e3:.3f}", seconds / slowest), *errors],
                kernel.arithmetic and ("integer" if kernel.arithmetic == "integer" else "float"),
            )
        )
    return rows


def _items(entries: Sequence[str], otherwise: str) -> str:
    return (
        f"<ul>{''.join(f'<li>{_text(x)}</li>' for x in entries)}</ul>"
        if entries
        else f"<p>{otherwise}</p>"
    )


def _bars(rows: Sequence[tuple[str, str, float]], style: str = "") -> str:
    cells = (
        f"<tr>{_cell(name, 'path')}{_bar(label, share, style)}</tr>" for name, label, share in rows
    )
    return f'<table class="bars">{"".join(cells)}</table>'


def _times(groups: Sequence[Group]) -> str:
    longest = max((x.seconds for x in groups), default=0) or 1
    return _bars(
        [(x.name, f"{x.share:.1%}, {x.seconds * 1e3:.3g} ms", x.seconds / longest) for x in groups]
    )


def _noisiest(validation: Validation) -> str:
    """Noise adds up, so a layer is judged by how much it adds to that of the layer before."""
    has_float = any(x.float_snr is not None for x in validation.layers)
    before, drops = math.inf, list[tuple[float, float, str]]()
    ratios: dict[str, float] = {}  # of each module's last op, since a mean inside it may be near 0
    for layer in validation.layers:
        if (ratio := layer.float_snr if has_float else layer.snr) is not None:
            ratios.pop(name := layer.module or layer_of(layer.location), None)
            ratios[name] = ratio
    for name, snr in ratios.items():
        if -math.inf < snr < before:
            added = 10 ** (-snr / 10) - 10 ** (-before / 10)
            drops.append((added, snr, name))
        before = snr if snr > -math.inf else before
    worst = sorted(drops, reverse=True)[:_MOST_NOISY]
    rows = [(name, f"falls to {snr:.0f} dB", added / worst[0][0]) for added, snr, name in worst]
    basis = (
        "the float model"
        if has_float
        else "the source. Give --float-model to see the noise of quantizing"
    )
    return (
        _bars(rows, "noise") if rows else "<p>None.</p>"
    ) + f"<p class='aside'>Against {basis}.</p>"


def _advice(advice: Advice) -> str:
    group, layers = advice.group, list(map(_text, advice.layers))
    listed = ", ".join(layers[:_MOST_LISTED])
    if rest := layers[_MOST_LISTED:]:
        listed = (
            f"<details><summary>{listed} and {len(rest)} more</summary>{', '.join(rest)}</details>"
        )
    return (
        f"<li><b>{_text(group.name)}: {group.share:.0%} of the time.</b> {_text(advice.text)}"
        f"<div class='aside'>{listed}</div></li>"
    )


def _alert(validation: Validation) -> str:
    """The gravest finding, which must not wait for the reader to scroll."""
    if validation.ok and not validation.warning:
        return ""
    return f'<p class="alert">{_text((validation.differences or validation.notes)[0])}</p>'


def render(title: str, graph: Graph, report: Report, timing: Timing, validation: Validation) -> str:
    before, after = _before(graph), _after(report, timing, validation)
    summary = summarise(report.kernels, timing.kernels)
    share, advice = summary.integer_share, "".join(map(_advice, summary.advice))
    figures = {
        "ms a call": f"{timing.call * 1e3:.3g}",
        **({} if share is None else {"of multiplies in integers": f"{share:.1%}"}),
        f"kernels, from {len(before) - len(graph.inputs)} ops": len(after),
        "MB of scratch": f"{report.arena_bytes / 1e6:.3g}",
        "validation": validation.headline,
    }
    columns = {
        "Kernel": 21,
        "Layer": 19,
        "Result": 15,
        "Schedule": 19,
        "ms": 8,
        "To source": 7,
        "To float": 6,
        "Clipped": 5,
    }
    return Template(resources.files(__package__).joinpath("page.html").read_text()).substitute(
        title=_text(title),
        alert=_alert(validation),
        figures="".join(
            f"<div><b>{_text(value)}</b>{name}</div>" for name, value in figures.items()
        ),
        kinds=_times(summary.kinds),
        modules=_times(summary.modules),
        slowest=_times(summary.slowest),
        noisiest=_noisiest(validation),
        advice=f"<ul>{advice}</ul>" if advice else "<p>No layer is in float or on a slow path.</p>",
        chains=f"{len(report.folded)} folded, {len(report.unfolded)} left in float",
        method=_text(validation.method),
        findings=_items(
            [*validation.differences, *validation.notes], "Every op keeps its promise."
        ),
        unfolded=_items([f"{x} ({x.location}): {x.reason}" for x in report.unfolded], "None."),
        after=_graph(columns, after),
        before=_graph({"Op": 25, "Layer": 50, "Result": 25}, before),
    )
