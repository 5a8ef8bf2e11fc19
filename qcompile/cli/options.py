"""The commands' arguments and help."""

from __future__ import annotations

import argparse
import re
from pathlib import Path
from typing import Any

from qcompile.pretrained import ACTIVATIONS, CACHE_DTYPES
from qcompile.targets import TARGET_NAMES
from qcompile.version import __version__

INCLUDE_DIR = Path(__file__).absolute().parents[1] / "include"
_EPILOG = """\
examples:
  qcompile compile model.onnx -o model.qcm --dim batch_size=1 --dim sequence_length=1:512
  qcompile run model.qcm --inputs in.npz -o out.npz
  qcompile validate model.qcm --reference model.onnx --inputs in.npz
  qcompile bench model.qcm --dim sequence_length=64
  qcompile generate model-Q4_K_M.gguf --prompt "What is the capital of France?"

exit codes:
  0 success               1 validation found a mismatch   2 a wrong argument or input
  3 an unsupported model  4 an artifact that cannot run   5 another failure
"""
_SUMMARIES = {
    "compile": "compile a model into one .qcm file",
    "run": "run a model on arrays",
    "validate": "check a model against the accuracy contract",
    "explain": "show a model's inputs, outputs, folded chains and kernels",
    "bench": "time a model, and each of its kernels",
    "generate": "answer a prompt with a language model, or chat with it",
}


class _PrintIncludeDir(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(INCLUDE_DIR)
        parser.exit()


def _dimension(text: str) -> tuple[str, tuple[int, int | None]]:
    found = re.fullmatch(r"(.+)=(?:(\d{1,18})|(\d{0,18}):(\d{0,18}))", text)
    if found is None:
        raise argparse.ArgumentTypeError(f"{text!r} is neither NAME=SIZE nor NAME=MIN:MAX")
    name, size, low, high = found.groups()
    return name, (int(size or low or 0), int(size or high) if size or high else None)


def _seconds(text: str) -> float:
    if not re.fullmatch(r"\d{1,4}(\.\d*)?|\.\d+", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds below 10,000")
    return float(text)


def _add_tensor_options(command: argparse.ArgumentParser, name: str) -> None:
    purpose = {
        "run": "",
        "compile": "; kernels are tuned for their sizes",
        "explain": "; kernels are tuned for their sizes",
    }.get(name, "; made up if left out")
    command.add_argument(
        "--inputs",
        nargs="+",
        action="extend",
        default=[],
        metavar="FILE",
        help=".npz or .npy files; arrays go by input name, else in order" + purpose,
    )
    command.add_argument(
        "--dim",
        type=_dimension,
        action="append",
        default=[],
        metavar="NAME=SIZE|NAME=MIN:MAX",
        help="pin or bound a symbolic dimension; `explain` lists them",
    )


def _add_checkpoint_options(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("for a checkpoint")
    group.add_argument(
        "--max-length", type=int, metavar="N", help="the most tokens in a text (default: 2048)"
    )
    group.add_argument(
        "--activations", choices=ACTIVATIONS, help="default: as the format's own runtime has them"
    )
    group.add_argument(
        "--cache-dtype", choices=CACHE_DTYPES, help="default: float16 for GGUF, and else float32"
    )


def _add_generating_options(command: argparse.ArgumentParser) -> None:
    asked = command.add_mutually_exclusive_group()
    asked.add_argument("--prompt", help="what to answer (default: each line that you type)")
    asked.add_argument(
        "--prompts",
        metavar="FILE",
        help='answer each line of a text file, or each "prompt" of a .jsonl file, as JSON lines',
    )
    command.add_argument("--system", help="the chat's system message")
    command.add_argument(
        "--raw", action="store_true", help="go on from the prompt, without the chat template"
    )
    command.add_argument(
        "--max-new-tokens", type=int, metavar="N", help="default: up to an end token"
    )
    group = command.add_argument_group("sampling", "Without these, the likeliest token is taken.")
    for name in ("--temperature", "--top-p", "--min-p", "--repetition-penalty"):
        group.add_argument(name, type=float, metavar="X")
    for name in ("--top-k", "--seed"):
        group.add_argument(name, type=int, metavar="N")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "qcompile",
        description="Compiles quantized PyTorch and ONNX models into exact, fast kernels.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--include-dir", action=_PrintIncludeDir, nargs=0, help="print the folder of qcompile.h"
    )
    parser.add_argument("--version", action="version", version=f"qcompile {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands = {}
    for name, summary in _SUMMARIES.items():
        command = commands[name] = subparsers.add_parser(
            name, help=summary, description=summary.capitalize() + ".", allow_abbrev=False
        )
        command.add_argument(
            "model",
            help="a .pt2, .onnx or .qcm file, or a checkpoint: a .gguf file, a folder or a hub "
            "name; a .pt2 or .qcm must be trusted, like a program",
        )
        if name == "generate":
            _add_generating_options(command)
        else:
            _add_tensor_options(command, name)
        _add_checkpoint_options(command)
        command.add_argument(
            "--target",
            choices=TARGET_NAMES,
            action="append",
            help="what to compile for (default: cpu, this machine); repeat it, best first, for one "
            "artifact that serves several CPUs",
        )
        command.add_argument("--json", action="store_true", help="print one JSON object")
    commands["compile"].add_argument(
        "-o", "--output", metavar="FILE", help="the artifact (default: the model's name, with .qcm)"
    )
    commands["run"].add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help="a .npz file, or a .npy for one output (default: print them)",
    )
    for name in ("validate", "explain"):
        commands[name].add_argument(
            "--reference",
            metavar="FILE",
            help="the file or the checkpoint that a .qcm was compiled from",
        )
        commands[name].add_argument(
            "--float-model",
            metavar="FILE",
            help="the model before quantization, to compare layers with",
        )
    commands["validate"].add_argument(
        "--reproducer",
        metavar="FILE",
        help="on a mismatch, save the first op that diverges as a .zip",
    )
    commands["explain"].add_argument(
        "--html",
        metavar="FILE",
        help="also run the model, and write a page with its graphs, times and errors",
    )
    commands["explain"].add_argument(
        "--dump",
        metavar="FOLDER",
        help="also write the graph after each pass, and each kernel's TIR and assembly or CUDA",
    )
    commands["bench"].add_argument(
        "--seconds", type=_seconds, default=1.0, help="how long to measure (default: 1)"
    )
    return parser
