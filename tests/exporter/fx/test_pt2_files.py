"""A file that is named `.pt2` and is something else."""

import logging
import zipfile

import numpy as np
import pytest
import torch

import qcompile

LAYER = torch.nn.Linear(2, 2)


def zipped(file, name):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(name, "{")


def cut_short(file):
    torch.export.save(torch.export.export(LAYER, (torch.ones(2),)), file)
    file.truncate(1000)


WRITERS = {
    "from torch.save": lambda file: torch.save(LAYER.state_dict(), file),
    "a TorchScript model": lambda file: torch.jit.save(torch.jit.trace(LAYER, torch.ones(2)), file),
    "NumPy's .npz": lambda file: np.savez(file, x=[1]),
    "a GGUF file": lambda file: file.write(b"GGUF\3\0\0\0"),
    "is empty": lambda file: None,
    "from AOTInductor": lambda file: zipped(file, "m/data/aotinductor/model/code.so"),
    "a zip archive of other files": lambda file: zipped(file, "notes.txt"),
    "cut short": cut_short,
    "it is damaged": lambda file: zipped(file, "m/models/model.json"),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_it_is_named_and_nothing_is_logged(kind, tmp_path, caplog, monkeypatch):
    with open(path := tmp_path / "model.pt2", "wb") as file:
        WRITERS[kind](file)
    caplog.clear()
    logger = logging.getLogger("torch.export")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    with pytest.raises(qcompile.InputError, match=kind):
        qcompile.compile(path)
    assert not caplog.records and not logger.filters
