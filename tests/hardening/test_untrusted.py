"""Files that somebody else has made reach nothing outside their folder, and run no code.

Checkpoints and configs have tests of their own, beside their readers'.
"""

import os
import pickle
import shutil

import h5py
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import graphport
from graphport import RequestError
from support import PHOTOS, graphs, reduced
from support.running import cli, forge, run_onnx

SECRET = np.float32([7, 11])


@pytest.fixture
def secret(tmp_path):
    (tmp_path / "secret.bin").write_bytes(SECRET.tobytes())
    (tmp_path / "given").mkdir()
    return tmp_path / "secret.bin"


def leaking(path, location, where="initializer"):
    """A graph that adds what lies at the location to its input."""
    tensor = onnx.TensorProto(name="w", dims=[2], data_type=1, data_location=1)
    tensor.external_data.add(key="location", value=str(location))
    model = onnx.load(graphs.write(path, "g (float[2] x) => (float[2] y) { y = Add (x, w) }"))
    if where == "initializer":
        model.graph.initializer.append(tensor)
    elif where == "constant":
        model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], value=tensor))
    else:
        places = numpy_helper.from_array(np.int64([0, 1]))
        model.graph.sparse_initializer.add(values=tensor, indices=places, dims=[2])
    path.write_bytes(model.SerializeToString())
    return path


@pytest.mark.parametrize("where", ["initializer", "constant", "sparse"])
@pytest.mark.parametrize("route", ["up", "absolute", "link"])
def test_external_data_outside_the_folder(route, where, secret, out):
    given = secret.with_name("given")
    (given / "link.bin").symlink_to(secret)
    location = {"up": "../secret.bin", "absolute": secret, "link": "link.bin"}[route]
    with pytest.raises(RequestError, match="outside its own folder"):
        graphport.convert(leaking(given / "model.onnx", location, where), out)


def test_external_data_as_a_hubs_cache_keeps_it(secret, out):
    given = secret.with_name("given")
    (given / "model.onnx").symlink_to(leaking(secret.with_name("blob"), "weights.bin", "constant"))
    (given / "weights.bin").symlink_to(secret)
    bundle = graphport.convert(given / "model.onnx", out)
    assert run_onnx(bundle.model, np.zeros(2, np.float32))["y"].tolist() == SECRET.tolist()
    secret.write_bytes(b"")
    with pytest.raises(RequestError):
        graphport.convert(given / "model.onnx", out)


@pytest.fixture
def bundle(plain, secret):
    return graphport.convert(plain, secret.with_name("given")).path


def refused_by_all(bundle, message):
    for use in (graphport.load, lambda path: graphport.convert(path, path.with_name("again"))):
        with pytest.raises(RequestError, match=message):
            use(bundle)


@pytest.mark.parametrize("name", ["model.onnx", "source", "manifest.json"])
def test_a_bundles_link_to_the_outside(name, bundle):
    (bundle / name).symlink_to((bundle / name).rename(bundle.with_name("elsewhere")))
    refused_by_all(bundle, "leads out of the bundle")


def test_an_unlisted_link_among_a_backends_files(bundle, secret):
    (bundle / "onnxruntime").mkdir()
    (bundle / "onnxruntime/model.bin").symlink_to(secret)
    refused_by_all(bundle, "leads out of the bundle")


def test_a_bundles_graph_with_external_data(bundle):
    leaking(bundle / "model.onnx", "../secret.bin")
    forge(bundle)
    refused_by_all(bundle, "weights in other files")


def test_a_tensor_that_is_merely_called_location(tmp_path, out):
    text = "g (float[2] x) => (float[2] location) { location = Abs (x) }"
    bundle = graphport.convert(graphs.write(tmp_path / "a.onnx", text), out)
    assert bundle.check_files().status == "passed"


def test_a_manifest_sets_no_option_but_its_backends_harmless_ones(bundle, secret, out, caplog):
    planted = {"provider_option": ["backend_path=/evil.so"], "images": [str(secret)], "opset": 99}
    forge(bundle, lambda manifest: manifest["backends"][0]["options"].update(planted))
    graphport.load(bundle).close()  # the CPU's provider would refuse any setting
    assert "never taken from a bundle" in caplog.text
    assert graphport.convert(bundle, out).verified


def test_a_manifest_names_no_folder_for_openvino_to_write_in(plain, out, tmp_path):
    graphport.convert(plain, out, backend="openvino")
    planted = {"openvino_option": [f"CACHE_DIR={tmp_path / 'written'}"]}
    forge(out, lambda manifest: manifest["backends"][0]["options"].update(planted))
    assert "never taken from a bundle" in cli("verify", out).stderr
    assert not (tmp_path / "written").exists()


class Payload:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("form", ["npy", "npz", "pickle"])
def test_arrays_run_no_code(form, bundle, tmp_path):
    payload, file = Payload(tmp_path / "ran"), tmp_path / "arrays.npz"
    with file.open("wb") as stream:
        if form == "pickle":
            pickle.dump(payload, stream)
        else:
            (np.save if form == "npy" else np.savez)(stream, np.array([payload]))
    with pytest.raises(RequestError, match="holds no arrays of numbers"):
        graphport.load(bundle)(file)
    shutil.copy(file, bundle / "source/results.npz")
    forge(bundle)
    assert "holds no arrays of numbers" in cli("verify", bundle, status=2).stderr
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("route", ["link", "soft link", "storage", "virtual"])
def test_hdf5_that_refers_to_other_files(route, tmp_path, out):
    source, shape = reduced.chain(tmp_path / "chain.onnx"), (1, 8, 12, 12)
    arrays, path = reduced.arrays(tmp_path / "arrays", x=shape), tmp_path / "set.h5"
    graphport.write_dataset(source, path, format="tensorrt-h5", images=arrays)
    other = str(shutil.copy(path, tmp_path / "other.h5"))
    with h5py.File(path, "r+") as file:
        (group,) = file["calib_data/end2end"].values()
        del group["0"]
        if route == "link":
            group["0"] = h5py.ExternalLink(other, f"{group.name}/0")
        elif route == "soft link":
            group["0"] = h5py.SoftLink(f"{group.name}/1")
        elif route == "storage":
            group.create_dataset("0", shape, "f4", external=[(other, 0, h5py.h5f.UNLIMITED)])
        else:
            layout = h5py.VirtualLayout(shape, "f4")
            layout[...] = h5py.VirtualSource(other, f"{group.name}/0", shape)
            group.create_virtual_dataset("0", layout)
    with pytest.raises(RequestError, match="refers to data in another place"):
        graphport.convert(source, out, precision="int8", calibration=path)


def test_postscript_named_like_labels_is_not_handed_to_ghostscript(lab, tmp_path, out):
    graphport.convert("[{}, {}]", out, loader="lab-painter")
    for name in ("images", "labels"):
        (tmp_path / name).mkdir()
    shutil.copy(PHOTOS[0], tmp_path / "images/a.jpg")
    (tmp_path / "labels/a.png").write_text("%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n")
    flags = ("--images", tmp_path / "images", "--annotations", tmp_path / "labels")
    assert "is not an image" in cli("eval", out, *flags, status=2).stderr
