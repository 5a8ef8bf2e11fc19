"""Finds a checkpoint's files, on disk or on the hub. It imports neither torch nor transformers."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qcompile.errors import InputError
from qcompile.files import existing_file, first_bytes, has_suffix, kind_of

_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(.+\.gguf))?", re.ASCII | re.IGNORECASE)
_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
# What a folder is read from. Code and pickles are never fetched.
_DATA = (".safetensors", ".json", ".jinja", ".txt", ".model")
_OTHER_MODELS = (".onnx", ".pt2", ".qcm")
_MOST_LISTED = 12


@dataclass(frozen=True)
class Checkpoint:
    path: Path  # a folder, or the first part of a GGUF file
    files: tuple[Path, ...]  # all that it is read from
    onnx: Path | None = None  # then the folder has only its settings and its tokenizer

    @property
    def is_gguf(self) -> bool:
        return self.path in self.files


def is_checkpoint(source: str | os.PathLike[str]) -> bool:
    """By its name, as for the other kinds of model."""
    if os.path.isdir(source) or has_suffix(source, ".gguf"):
        return True
    is_other = os.path.exists(source) or Path(source).suffix.lower() in _OTHER_MODELS
    return not is_other and _on_hub(source) is not None


def _on_hub(source: Any) -> re.Match[str] | None:
    """Not a name within a folder that is here, which is a mistyped path."""
    is_local = not isinstance(source, str) or os.path.lexists(source.partition("/")[0] or "/")
    return None if is_local else _HUB_NAME.fullmatch(source)


def located(source: Any) -> Checkpoint:
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"a checkpoint is a .gguf file, a folder or a hub name, not a {type(source).__name__}"
        )
    name = _on_hub(source)
    path = _downloaded(name[1], name[2]) if name else Path(source)
    if os.path.isdir(path):
        return _in_folder(path)
    return _onnx(existing_file(path)) if has_suffix(path, ".onnx") else _gguf(path)


def _onnx(file: Path) -> Checkpoint:
    """The hub keeps such files in a folder of their own. Their data has a name like theirs."""
    home = file.absolute().parent
    folder = home.parent if home.name == "onnx" and not (home / "tokenizer.json").exists() else home
    data = (home / x for x in _names_in(home) if x.startswith(file.name))
    settings = (folder / x for x in _names_in(folder) if x.endswith(_DATA[1:]))
    return Checkpoint(folder, tuple(x for x in (*data, *settings) if x.is_file()), home / file.name)


def _names_in(folder: Path) -> list[str]:
    try:
        return sorted(x.name for x in folder.iterdir() if not x.name.startswith("."))
    except OSError as error:
        raise InputError(f"cannot read {str(folder)!r}: {error.strerror}") from None


def _part_names(name: str) -> list[str]:
    if (part := _PART.fullmatch(name)) is None or not int(part[3]):
        return [name]
    return [f"{part[1]}-{at + 1:05}-of-{part[3]}{part[4]}" for at in range(int(part[3]))]


def _gguf(path: Path) -> Checkpoint:
    files = tuple(existing_file(path.with_name(x)) for x in _part_names(existing_file(path).name))
    for file in files:
        if not (start := first_bytes(file)).startswith(b"GGUF"):
            kind = kind_of(start) or "of an unknown kind"
            advice = "; name the folder that has it and config.json" * ("safetensors" in kind)
            raise InputError(f"{str(file)!r} is not a GGUF file: it is {kind}{advice}")
    return Checkpoint(files[0], files)


def _in_folder(folder: Path) -> Checkpoint:
    names = _names_in(folder)
    graphs = [x for x in names if has_suffix(x, ".onnx")]
    if graphs and not any(x.endswith(".safetensors") or has_suffix(x, ".gguf") for x in names):
        if len(graphs) > 1:
            listed = ", ".join(map(repr, graphs[:_MOST_LISTED]))
            raise InputError(f"{str(folder)!r} has several ONNX files; name one: {listed}")
        return _onnx(existing_file(folder / graphs[0]))
    if only := _only_gguf(str(folder), names):
        return _gguf(folder / only)
    files = (folder / x for x in names if x.endswith(_DATA) and not (folder / x).is_dir())
    return Checkpoint(folder, tuple(map(existing_file, files)))


def _only_gguf(place: str, names: list[str]) -> str | None:
    """None if the files are a model in transformers' own form."""
    if "config.json" in names and any(x.endswith(".safetensors") for x in names):
        return None
    found = sorted({_part_names(x)[0] for x in names if has_suffix(x, ".gguf")})
    if len(found) == 1:
        return found[0]
    if found:
        listed = ", ".join(map(repr, found[:_MOST_LISTED])) + ", ..." * (len(found) > _MOST_LISTED)
        raise InputError(f"{place!r} has several GGUF files; add one to its name: {listed}")
    if "config.json" in names and any(x.endswith((".bin", ".pt", ".pth")) for x in names):
        raise InputError(
            f"{place!r} has its weights only as pickles, which could run code. If you trust them, "
            "load the model with transformers, and save it again."
        )
    raise InputError(f"{place!r} has neither a GGUF file, nor config.json with safetensors files")


def _downloaded(name: str, file: str | None) -> Path:
    import huggingface_hub as hub

    def fetched(*patterns: str) -> Path:
        return Path(hub.snapshot_download(name, allow_patterns=[*patterns], ignore_patterns="*/*"))

    try:
        if file is None:
            folder = fetched(*(f"*{suffix}" for suffix in _DATA))
            if (folder / "config.json").exists() and any(folder.glob("*.safetensors")):
                return folder
            file = _only_gguf(name, [x for x in hub.list_repo_files(name) if "/" not in x])
        parts = [hub.hf_hub_download(name, x) for x in _part_names(str(file))]
    except InputError:
        raise
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        cause = " ".join(str(error).split())
        whole = "/".join(filter(None, (name, file)))
        raise InputError(
            f"{whole!r} is no file here, and the hub does not give it: {cause}"
        ) from None
    return Path(parts[0])
