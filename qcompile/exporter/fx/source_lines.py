"""The source line and the layer that an op comes from."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from types import FrameType

import torch

from qcompile.torch_private import line_map

_LIBRARY_FOLDERS = tuple(
    os.path.dirname(path) + os.sep
    for path in (torch.__file__, os.path.dirname(os.path.dirname(__file__)))
)


def place_in(frame: FrameType | None, module_names: Mapping[int, str]) -> tuple[str, str]:
    """The innermost line of the user's code, and the innermost module."""
    location, module = "", None
    while frame is not None and frame.f_code.co_name != "_run_source":
        owner = frame.f_locals.get("self") if frame.f_code.co_name == "forward" else None
        if isinstance(owner, torch.fx.GraphModule) and (node := _node_at(owner, frame)) is not None:
            line, path = place_of(node)
            if line:
                return line, module or path
            module = module or path or None
        if module is None:
            module = module_names.get(id(owner))
        if not location and is_users(frame.f_code.co_filename):
            location = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return location, module or ""


def is_users(file: str) -> bool:
    return not file.startswith((*_LIBRARY_FOLDERS, "<eval_with_key>"))


def _node_at(module: torch.fx.GraphModule, frame: FrameType) -> torch.fx.Node | None:
    position = line_map(module).get(frame.f_lineno - frame.f_code.co_firstlineno)
    nodes = module.graph.nodes
    return next((node for at, node in enumerate(nodes) if at == position), None)


def place_of(node: torch.fx.Node) -> tuple[str, str]:
    """The source line and the module path of an FX node."""
    if noted := node.meta.get("custom", {}).get("qcompile"):
        return str(noted[0]), str(noted[1])
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if is_users(frame[0])]
    modules = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    return ":".join(own[-1]) if own else "", modules[-1] if modules else ""
