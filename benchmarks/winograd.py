"""What Winograd's larger weights buy on ResNet-50: prints a table in docs/benchmarks.md."""

from functools import partial
from pathlib import Path
from unittest import mock

import qcompile
from benchmarks.onnx_files import FILES, FOLDER
from benchmarks.timing import chosen_rows, print_row, side_by_side
from qcompile.lowering.cpu.products.convolutions.winograd import WinogradRoute
from qcompile.runtime.model import CompiledModel
from qcompile.targets import CPU_TARGETS

TARGETS = [x.name for x in CPU_TARGETS if x.name != "generic" and not x.missing_here()]


def megabytes(model: CompiledModel) -> float:
    model.save(path := Path(FOLDER.name) / "sized.qcm")
    return path.stat().st_size / 1e6


def main() -> None:
    targets, (path, arrays) = chosen_rows(__doc__, TARGETS), FILES["resnet50"]()
    print_row(["Target", "ms", "ms without", "Gain", "Artifact, MB", "MB without"], header=True)
    for target in targets:
        models = {"with": qcompile.compile(path, arrays, target)}
        with mock.patch.object(WinogradRoute, "accepts", return_value=False):
            models["without"] = qcompile.compile(path, arrays, target)
        times = side_by_side({key: partial(x, *arrays) for key, x in models.items()}, rounds=15)
        gain = times["without"] / times["with"]
        print_row([target, *times.values(), gain, *map(megabytes, models.values())])


if __name__ == "__main__":
    main()
