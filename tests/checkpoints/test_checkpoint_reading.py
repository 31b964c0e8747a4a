import zipfile
from collections import OrderedDict, defaultdict
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from graphport_torch import is_checkpoint, read_checkpoint

ONES, ZEROS = {"w": torch.ones(2)}, {"w": torch.zeros(2)}


class Tagged(torch.Tensor):
    pass


def assert_holds(path, expected):
    checkpoint = read_checkpoint(path)
    assert checkpoint.shapes == {key: tuple(value.shape) for key, value in expected.items()}
    assert list(checkpoint.weights) == list(checkpoint.shapes)
    for key, value in expected.items():
        array = checkpoint.weights[key]
        assert (f"torch.{array.dtype.name}", array.shape) == (str(value.dtype), value.shape)
        assert array.astype(complex).tolist() == value.tolist()
        assert not array.flags.writeable


def test_dtypes_and_ranks(save_any):
    names = ["float64", "float32", "float16", "bfloat16"]
    names += ["int64", "int32", "int16", "int8", "uint8", "bool"]
    state = {name: (torch.arange(6).reshape(2, 3) * 1.5).to(getattr(torch, name)) for name in names}
    state |= {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 3)}
    assert_holds(save_any(state), state)


@pytest.mark.skipif(not hasattr(torch, "uint16"), reason="needs torch 2.3")
def test_dtype_without_a_storage_class(save_any):
    state = {"w": torch.tensor([1, 60000]).to(torch.uint16)}
    assert_holds(save_any(state), state)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_views_parameters_and_subclasses(save_pickled, protocol):
    base = torch.arange(24.0).reshape(2, 3, 4)
    annotated = torch.nn.Parameter(torch.ones(2))
    annotated.initialised = True
    state = {
        "slice": base[1, 1:, ::2],
        "base": base,
        "permuted": base.permute(2, 0, 1),
        "expanded": torch.arange(3).expand(5, 3),
        "complex": torch.tensor([1 + 2j]),
        "parameter": torch.nn.Parameter(base[0]),
        "annotated": annotated,
        "subclass": torch.ones(3).as_subclass(Tagged),
    }
    path = save_pickled(state, pickle_protocol=protocol)
    assert_holds(path, state)
    assert list(read_checkpoint(path).shapes) == list(state)


def test_tensors_saved_on_a_gpu(save_pickled, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    path = save_pickled(ONES)
    assert b"cuda:3" in path.read_bytes()
    assert_holds(path, ONES)


def test_path_that_is_not_ascii(tmp_path):
    path = tmp_path / "模型 é.pth"
    torch.save(ONES, path)
    assert_holds(path, ONES)


def test_archive_repacked_with_compression(save, tmp_path):
    repacked = tmp_path / "repacked.pth"
    with (
        zipfile.ZipFile(save(ONES)) as source,
        zipfile.ZipFile(repacked, "w", zipfile.ZIP_DEFLATED) as target,
    ):
        for name in source.namelist():
            target.writestr(name, source.read(name))
    assert_holds(repacked, ONES)


@pytest.mark.skipif(not hasattr(torch.serialization, "set_crc32_options"), reason="needs torch 2.6")
def test_archive_without_checksums(save, caplog):
    torch.serialization.set_crc32_options(False)
    try:
        path = save(ONES)
    finally:
        torch.serialization.set_crc32_options(True)
    assert_holds(path, ONES)
    assert "without checksums" in caplog.text


@pytest.mark.parametrize("key", ["state_dict", "model", "model_state_dict", "net", "generator"])
def test_training_checkpoint(save_pickled, key, caplog):
    network = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    optimizer = torch.optim.Adam(network.parameters())
    network(torch.rand(4, 2)).sum().backward()
    optimizer.step()
    path = save_pickled(
        {"optimizer": optimizer.state_dict(), key: network.state_dict(), "epoch": 1}
    )
    assert_holds(path, network.state_dict())
    assert not caplog.messages


@pytest.mark.parametrize(
    "content",
    [
        {"model": {"state_dict": ONES}},
        {"model": ONES, "loss": torch.tensor(0.5)},
        {"model": torch.nn.ReLU(), "state_dict": ONES},
        {"state_dict": defaultdict(list, ONES)},
        {**ONES, "meta": {"mean": torch.zeros(3)}},
    ],
)
def test_other_containers(save, content):
    assert_holds(save(content), ONES)


@pytest.mark.parametrize(
    ("chosen", "other"),
    [("state_dict", "ema_state_dict"), ("state_dict", "model"), ("model", "ema")],
)
def test_choice_between_weights_is_noted(save, chosen, other, caplog):
    assert_holds(save({other: ZEROS, chosen: ONES}), ONES)
    assert f"from `{chosen}`; it also holds {other}" in caplog.text


def test_entries_that_are_not_tensors_are_noted(save, caplog):
    assert_holds(save({**ONES, "head._extra_state": {"version": 2}}), ONES)
    assert "head._extra_state" in caplog.text


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "_orig_mod.module.module."])
def test_wrapper_prefixes_are_stripped(save_any, prefix):
    assert_holds(save_any({f"{prefix}w": torch.ones(2)}), ONES)


def test_prefix_of_only_some_keys_stays(save):
    state = {"module.w": torch.ones(1), "head.w": torch.ones(1)}
    assert_holds(save(state), state)


def test_mmengine_checkpoint():
    checkpoint = read_checkpoint(Path(__file__).parents[1] / "data" / "mmengine_training.pth")
    assert checkpoint.shapes["0.weight"] == (2, 3, 1, 1)
    assert checkpoint.weights["0.weight"].all()  # its ema_state_dict is all zeros
    assert checkpoint.config_text == "model = dict(type='Toy')\n"
    assert checkpoint.meta["dataset_meta"] == {"classes": ("a", "b")}


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_meta_is_plain_data(save_pickled, protocol):
    ordered = OrderedDict(b=1, a=[None, True, 2**70])
    ordered.attribute = "kept by pickle"
    values = {
        "ordered": ordered,
        "sets": [{1, (2, 3)}, frozenset("é"), set()],
        "bytes": [b"\xff\0", b"", bytearray(b"ab")],
        "scalars": [np.float32(0.5), np.int64(3), np.bool_(False), np.str_("cat")],
        "dtype": np.dtype("<f2"),
        (1, 2): "tuple key",
    }
    arrays = [
        np.asfortranarray(np.arange(6.0).reshape(2, 3)),
        np.array([1, 2], ">i4"),
        np.array(["cat", "zebra"]),
        np.zeros((0, 2)),
    ]
    content = {"state_dict": ONES, "meta": {**values, "arrays": arrays}}
    meta = dict(read_checkpoint(save_pickled(content, pickle_protocol=protocol)).meta)
    for read, saved in zip(meta.pop("arrays"), arrays, strict=True):
        np.testing.assert_array_equal(read, saved, strict=True)
    assert meta == values


@pytest.mark.parametrize(
    ("meta", "text"),
    [({"config": "a"}, "a"), ({"cfg": "b"}, "b"), ({"cfg": {"a": 1}}, None), (None, None)],
)
def test_config_text(save, meta, text):
    checkpoint = read_checkpoint(save({"state_dict": ONES, "meta": meta}))
    assert (checkpoint.meta, checkpoint.config_text) == (meta or {}, text)


def test_safetensors_metadata(tmp_path):
    safetensors.torch.save_file(ONES, tmp_path / "w", metadata={"format": "pt"})
    assert read_checkpoint(tmp_path / "w").meta == {"format": "pt"}


def test_weights_are_found_after_a_change_of_directory(save, monkeypatch):
    path = save(ONES)
    monkeypatch.chdir(path.parent)
    checkpoint = read_checkpoint(Path(path.name))
    monkeypatch.chdir(path.parent.parent)
    assert checkpoint.weights["w"].tolist() == [1, 1]


def test_recognised_by_content(save_any, tmp_path):
    assert is_checkpoint(save_any(ONES).rename(tmp_path / "download"))


@pytest.mark.parametrize("name", ["a.pth", "a.PT", "a.bin", "a.ckpt", "a.safetensors", "a.pth.tar"])
def test_recognised_by_suffix(tmp_path, name):
    (tmp_path / name).write_text("<html>")
    assert is_checkpoint(tmp_path / name)


def test_other_things_are_not_recognised(tmp_path):
    (tmp_path / "folder.pth").mkdir()
    (tmp_path / "model.onnx").write_bytes(b"\x08\x08\x12\x07pytorch")
    (tmp_path / "image.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    (tmp_path / "config.json").write_text('{"abcd":{}}')
    np.savez(tmp_path / "arrays.npz", a=np.ones(1))
    assert not [path for path in [*tmp_path.iterdir(), tmp_path / "absent"] if is_checkpoint(path)]
