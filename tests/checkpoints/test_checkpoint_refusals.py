import gzip
import pickle
import random
import tarfile
import zipfile

import pytest
import torch

from graphport.plugin import RequestError
from graphport_torch import read_checkpoint

STATE = {"w": torch.arange(100.0)}


def assert_refused(path, words):
    with pytest.raises(RequestError) as caught:
        dict(read_checkpoint(path).weights)
    assert caught.value.cause.startswith(str(path))
    assert words in caught.value.cause.removeprefix(str(path))
    assert caught.value.fix


def test_missing_file_and_folder(tmp_path):
    assert_refused(tmp_path / "absent.pth", "does not exist")
    assert_refused(tmp_path, "is a folder")


FOREIGN_FILES = {
    "is empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n",
    "HTML": b"\n<!DOCTYPE html><title>Quota exceeded</title>",
    "pickle that torch.save did not write": pickle.dumps({"a": 1}),
    "gzip": gzip.compress(b"weights"),
    "tar archive": tarfile.TarInfo("weights").tobuf(),
    "not a PyTorch or safetensors checkpoint": random.Random(0).randbytes(1000),
}


@pytest.mark.parametrize("words", FOREIGN_FILES)
def test_foreign_file(tmp_path, words):
    path = tmp_path / "a.pth"
    path.write_bytes(FOREIGN_FILES[words])
    assert_refused(path, words)


def test_other_zip(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.pth", "w") as archive:
        archive.writestr("release/readme.txt", "hello")
    assert_refused(tmp_path / "a.pth", "zip archive that torch.save did not write")


@pytest.mark.parametrize("length", [40, 200, -100, -1])
def test_cut_file(save_any, length):
    path = save_any(STATE)
    path.write_bytes(path.read_bytes()[:length])
    assert_refused(path, "cut short")


def flip_data_of(tensor, path):
    data = bytearray(path.read_bytes())
    data[data.index(tensor.numpy().tobytes())] ^= 1
    path.write_bytes(data)


def test_damaged_weights_are_found_when_they_are_read(save):
    path = save(STATE)
    flip_data_of(STATE["w"], path)
    assert read_checkpoint(path).shapes == {"w": (100,)}
    assert_refused(path, "CRC")


def test_optimizer_state_is_never_read(save):
    momentum = torch.full((9,), 7.0)
    path = save({"state_dict": STATE, "optimizer": {"state": {0: {"momentum": momentum}}}})
    flip_data_of(momentum, path)
    assert read_checkpoint(path).weights["w"].tolist() == STATE["w"].tolist()


def test_file_replaced_before_its_weights_are_read(save_any):
    checkpoint = read_checkpoint(save_any(STATE))
    save_any({"w": torch.zeros(500)})
    with pytest.raises(RequestError, match="changed while"):
        dict(checkpoint.weights)


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: {"model": m, "statistics": STATE}])
def test_whole_model(save_pickled, wrap):
    path = save_pickled(wrap(torch.nn.Linear(1, 1)))
    assert_refused(path, "whole pickled model (torch.nn.modules.linear.Linear)")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript(tmp_path):
    torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1)).save(str(tmp_path / "a.pt"))
    assert_refused(tmp_path / "a.pt", "TorchScript")


@pytest.mark.parametrize("content", [{"epoch": 1}, {"state_dict": {}}, [1], torch.ones(1)])
def test_no_named_tensors(save_pickled, content):
    assert_refused(save_pickled(content), "no named tensors")


@pytest.mark.parametrize("keys", [("teacher", "student"), ("model", "net")])
def test_ambiguous_weights(save, keys):
    assert_refused(save(dict.fromkeys(keys, STATE)), f"several sets of weights: {', '.join(keys)}")


UNSUPPORTED = {
    "w is sparse": lambda: torch.eye(2).to_sparse(),
    "w is quantized": lambda: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8),
    "w is on the meta device": lambda: torch.ones(2, device="meta"),
    "w is a negated or conjugated view": lambda: torch.tensor([1j]).conj(),
}


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("words", UNSUPPORTED)
def test_unsupported_tensor(save_pickled, words):
    tensor = UNSUPPORTED[words]()
    assert_refused(save_pickled({"w": tensor}), words)
    beside = read_checkpoint(save_pickled({"other": [tensor], "state_dict": STATE}))
    assert beside.weights["w"].tolist() == STATE["w"].tolist()


@pytest.mark.skipif(not hasattr(torch, "float8_e5m2"), reason="needs torch 2.1")
def test_float8(save_any):
    assert_refused(save_any({"w": torch.ones(2).to(torch.float8_e5m2)}), "w has the type")


@pytest.mark.filterwarnings("ignore:invalid .*escape sequence")
def test_any_damage_gives_a_result_or_a_request_error(save_any):
    path = save_any({"a.w": torch.ones(2, 3), "a.b": torch.arange(2)})
    intact = path.read_bytes()
    generator = random.Random(0)
    variants = [intact[:length] for length in range(0, len(intact), 7)]
    for _ in range(400):
        data = bytearray(intact)
        for _ in range(generator.randint(1, 3)):
            data[generator.randrange(len(data))] = generator.randrange(256)
        variants.append(data)
    refused = 0
    for data in variants:
        path.write_bytes(data)
        try:
            checkpoint = read_checkpoint(path)
            shapes = {key: array.shape for key, array in checkpoint.weights.items()}
        except RequestError:
            refused += 1
        else:
            assert shapes == checkpoint.shapes
    assert 0 < refused < len(variants)
