import json

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image

import graphport
from support import PHOTOS, SHARED
from support.running import cli, cli_json

HUB_NAME = "timm/resnet18.a1_in1k"


def save_model(folder, architecture="test_resnet", preprocessing=None, **config):
    torch.manual_seed(0)
    config = {"architecture": architecture, "num_classes": 7, **config}
    network = timm.create_model(architecture, num_classes=7, **config.get("model_args", {})).eval()
    config["pretrained_cfg"] = {
        **network.pretrained_cfg,
        "num_classes": 1000,
        **(preprocessing or {}),
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(network.state_dict(), folder / "model.safetensors")
    return folder


def test_one_logit_gets_a_sigmoid(tmp_path, out):
    folder = save_model(tmp_path / "binary", num_classes=1)
    network = timm.create_model("test_resnet", num_classes=1)
    network.fc.weight.data.mul_(0.01), network.fc.bias.data.fill_(-1)
    safetensors.torch.save_file(network.state_dict(), folder / "model.safetensors")
    found = graphport.load(graphport.convert(folder, out))(PHOTOS[0])
    assert found.scores == pytest.approx([1 / (1 + np.e)], abs=0.01)


def timms_own_scores(name, paths):
    network = timm.create_model(name, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    with torch.no_grad():
        return network(
            torch.stack([transform(Image.open(path).convert("RGB")) for path in paths])
        ).softmax(1)


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    try:
        return graphport.convert(HUB_NAME, tmp_path_factory.mktemp("timm") / "out")
    except graphport.UnavailableError as error:
        pytest.skip(error.cause)


def test_a_pretrained_model_gives_timms_own_top_five(pretrained):
    images = [*PHOTOS, *sorted((SHARED / "data/images/imagenet_val").glob("*.JPEG"))]
    expected = timms_own_scores(f"hf-hub:{HUB_NAME}", images).topk(5)
    listing = cli_json("run", pretrained.path, *images)
    assert [
        [each["label"] for each in entry["classes"][:5]] for entry in listing
    ] == expected.indices.tolist()
    np.testing.assert_allclose(
        [[each["score"] for each in entry["classes"][:5]] for entry in listing],
        expected.values,
        atol=1e-4,
    )
    assert "cat" in listing[1]["classes"][0]["name"] or "tabby" in listing[1]["classes"][0]["name"]


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "timm:resnet18", f"hf-hub:{HUB_NAME}"])
@pytest.mark.long
def test_other_spellings_of_its_name(pretrained, name, out):
    bundle = graphport.convert(name, out, verify=False, simplify=False)
    assert bundle.manifest.source.sha256 == pretrained.manifest.source.sha256


def test_names_that_cannot_be_had(monkeypatch, out):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert (
        "Did you mean resnet18.a1_in1k" in cli("timm:resnet18.a1_in1", "-o", out, status=2).stderr
    )
    assert "could not be fetched" in cli("timm/not_cached.in1k", "-o", out, status=3).stderr


@pytest.mark.parametrize(
    "preprocessing",
    [
        {"crop_mode": "center", "crop_pct": 0.875, "interpolation": "bicubic"},
        {
            "crop_mode": "center",
            "crop_pct": 0.9,
            "input_size": [3, 65, 96],
            "interpolation": "bilinear",
        },
        {"crop_mode": "squash", "crop_pct": 0.93, "interpolation": "lanczos"},
        {"crop_mode": "border", "crop_pct": 1.0, "mean": [0.2, 0.5, 0.7]},
        {"crop_mode": "border", "crop_pct": 0.8, "input_size": [3, 99, 64]},
        {"crop_mode": "center", "crop_pct": 1.15},
    ],
)
def test_a_folder_with_its_own_preprocessing_and_names(preprocessing, tmp_path, out):
    folder = save_model(tmp_path / "mine", preprocessing=preprocessing, label_names=list("abcdefg"))
    random = np.random.default_rng(0)
    paths = [tmp_path / f"{index}.png" for index in range(12)]
    for path in paths:
        Image.fromarray(random.integers(0, 256, (*random.integers(20, 300, 2), 3), np.uint8)).save(
            path
        )
    # With --images each tensor is compared with the one that timm's transform makes.
    bundle = graphport.convert(folder, out, images=paths)
    assert bundle.manifest.labels == tuple("abcdefg")
    expected = timms_own_scores(f"local-dir:{folder}", paths)
    for found, scores in zip(graphport.load(bundle)(paths), expected, strict=True):
        np.testing.assert_allclose(found.scores, scores[found.labels], atol=1e-6)


@pytest.mark.parametrize("architecture", ["test_convnext", "test_efficientnet", "test_byobnet"])
def test_free_sizes_and_batches(architecture, tmp_path, out):
    options = {"size": "dynamic", "batch": "dynamic", "embed_preprocess": True}
    assert graphport.convert(save_model(tmp_path / "mine", architecture), out, **options).verified


def test_a_transformer_has_one_size(tmp_path, out):
    folder = save_model(tmp_path / "mine", "test_vit")
    assert (
        graphport.convert(folder, out, batch="dynamic", outputs="raw").manifest.outputs[0].name
        == "logits"
    )
    with pytest.raises(graphport.RequestError, match="takes 160x160 and no other size"):
        graphport.convert(folder, out, size="dynamic")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_classes": 80}, "If the weights have 7 classes"),
        ({"architecture": "hf-hub:someone/else"}, "has no architecture"),
        ({"model_args": {"checkpoint_path": "other.pth"}}, "no part of a network"),
        ({"label_names": ["a"]}, "names 1 classes"),
        ({"crop_mode": "spiral"}, "crop_mode 'spiral'"),
    ],
)
def test_a_config_that_does_not_fit(change, message, tmp_path, out):
    path = save_model(tmp_path / "mine") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(graphport.RequestError, match=message):
        graphport.convert(path.parent, out)


def test_a_thousand_unnamed_classes_are_not_taken_for_imagenets(tmp_path, out):
    folder = save_model(tmp_path / "mine")
    network = timm.create_model("test_resnet", num_classes=1000)
    safetensors.torch.save_file(network.state_dict(), folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"num_classes": 1000}
    (folder / "config.json").write_text(json.dumps(config))
    assert graphport.convert(folder, out).manifest.labels[:2] == ("0", "1")
    del config["pretrained_cfg"]["mean"]
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(graphport.RequestError, match="normalisation: mean"):
        graphport.convert(folder, out)


def test_offline_a_cached_model_with_only_the_older_weights_file_loads(tmp_path, out, monkeypatch):
    repository, commit = tmp_path / "hub/models--someone--mine", "a" * 40
    for part in ("refs", "snapshots"):
        (repository / part).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    weights = save_model(repository / "snapshots" / commit) / "model.safetensors"
    torch.save(safetensors.torch.load_file(weights), weights.with_name("pytorch_model.bin"))
    weights.unlink()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    assert cli_json("hf-hub:someone/mine", "-o", out)["verified"]
