"""Names on the hub, which a folder stands in for."""

import shutil
from fnmatch import fnmatch

import huggingface_hub as hub
import pytest
import torch

import qcompile
from tests.exporter.checkpoints import writing


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """The files of owner/name. Those that are downloaded appear beside it, in `fetched`."""
    files, fetched = tmp_path / "files", tmp_path / "fetched"
    files.mkdir(), fetched.mkdir()

    def names(repo):
        assert repo == "owner/name"
        return [x.name for x in files.iterdir()]

    def download(repo, name):
        assert repo == "owner/name"
        return shutil.copy(files / name, fetched)

    def snapshot(repo, allow_patterns, ignore_patterns):
        for name in names(repo):
            if any(fnmatch(name, x) for x in allow_patterns):
                download(repo, name)
        return str(fetched)

    monkeypatch.setattr(hub, "list_repo_files", names)
    monkeypatch.setattr(hub, "hf_hub_download", download)
    monkeypatch.setattr(hub, "snapshot_download", snapshot)
    return files


def fetched_from(repository):
    return sorted(x.name for x in (repository.parent / "fetched").iterdir())


def assert_opens(source, model):
    opened = qcompile.from_pretrained(source, "float")
    torch.testing.assert_close(writing.logits_of(opened), writing.logits_of(model))


def test_the_only_gguf_file_comes_with_all_its_parts_and_without_code(repository):
    _, model = writing.llama_file(repository / "m.gguf", split_max_tensors=8)
    parts = sorted(x.name for x in repository.iterdir())
    (repository / "modeling.py").touch(), (repository / "pytorch_model.bin").touch()
    assert_opens("owner/name", model)
    assert len(parts) > 1 and fetched_from(repository) == parts


def test_of_several_gguf_files_only_the_named_one_comes(repository):
    _, model = writing.llama_file(repository / "m-Q8_0.gguf")
    (repository / "m-Q4_0.gguf").touch()
    with pytest.raises(qcompile.InputError, match=r"several GGUF files.*m-Q4_0.gguf.*m-Q8_0.gguf"):
        qcompile.from_pretrained("owner/name")
    with pytest.raises(qcompile.InputError, match=r"'owner/name/other.gguf' is no file here"):
        qcompile.from_pretrained("owner/name/other.gguf")
    assert_opens("owner/name/m-Q8_0.gguf", model)
    assert fetched_from(repository) == ["m-Q8_0.gguf"]
