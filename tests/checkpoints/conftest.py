import pytest
import safetensors.torch
import torch


def save_zip(content, path, **options):
    torch.save(content, path, **options)


def save_legacy(content, path, **options):
    torch.save(content, path, _use_new_zipfile_serialization=False, **options)


SAVERS = {"zip": save_zip, "legacy": save_legacy, "safetensors": safetensors.torch.save_file}


def saver(name, folder):
    def save(content, **options):
        path = folder / "weights.pth"
        SAVERS[name](content, path, **options)
        return path

    return save


@pytest.fixture
def save(tmp_path):
    """Saves as torch does by default, and returns the path."""
    return saver("zip", tmp_path)


@pytest.fixture(params=["zip", "legacy"])
def save_pickled(request, tmp_path):
    return saver(request.param, tmp_path)


@pytest.fixture(params=SAVERS)
def save_any(request, tmp_path):
    return saver(request.param, tmp_path)
