"""What a folder can hold, and what is refused."""

import json

import pytest
import safetensors.torch
import torch

import graphport
from support import pretrained
from support.running import cli


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def without(folder, ending):
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    kept = {key: value for key, value in weights.items() if not key.endswith(ending)}
    safetensors.torch.save_file(kept, folder / "model.safetensors")


CODE = {"AutoModel": "code.Model", "AutoImageProcessor": "code.Model"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda folder: edit(folder / "config.json", auto_map=CODE), "auto_map"),
        (lambda folder: edit(folder / "preprocessor_config.json", auto_map=CODE), "auto_map"),
        (
            lambda folder: edit(folder / "config.json", architectures=["Mine"]),
            "no architecture 'Mine'",
        ),
        (
            lambda folder: edit(folder / "config.json", architectures=["BertModel"]),
            "is a BertModel",
        ),
        (lambda folder: edit(folder / "config.json", id2label={0: "a", 1: "b"}), "another shape"),
        (
            lambda folder: edit(folder / "config.json", id2label=dict(enumerate("abc", 1))),
            "not numbered from 0 to 2",
        ),
        (
            lambda folder: edit(folder / "config.json", backbone="local-dir:."),
            "outside the model's folder",
        ),
        (lambda folder: edit(folder / "config.json", architectures=["ViTMAEModel"]), "random"),
        (lambda folder: edit(folder / "preprocessor_config.json", crop_pct=0.9), "with crop_pct"),
        (lambda folder: edit(folder / "config.json", num_hidden_layers=1), "not in the network"),
        (lambda folder: without(folder, "classifier.bias"), "missing from the checkpoint"),
        (
            lambda folder: (folder / "preprocessor_config.json").unlink(),
            "pre-processing is not known",
        ),
        (
            lambda folder: edit(folder / "preprocessor_config.json", do_resize=False),
            "with do_resize off",
        ),
    ],
)
def test_a_refusal_names_the_cause_and_no_code_runs(change, message, tmp_path, out):
    folder = pretrained.save("vit", tmp_path)
    (folder / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    change(folder)
    with pytest.raises(graphport.RequestError, match=message):
        graphport.convert(folder, out)
    assert not (tmp_path / "ran").exists()


def test_shards_in_half_precision_and_a_kernel_from_the_hub(tmp_path, out):
    model, processor = pretrained.seeded("vit")
    model.to(torch.bfloat16).save_pretrained(tmp_path / "vit", max_shard_size="30KB")
    processor.save_pretrained(tmp_path / "vit")
    edit(tmp_path / "vit/config.json", _attn_implementation="kernels-community/none")
    assert len(list((tmp_path / "vit").glob("*.safetensors"))) > 1
    assert graphport.convert(tmp_path / "vit", out).verified


def test_a_processor_that_does_more_than_is_described_fails_verification(tmp_path, out):
    folder = pretrained.save("vit", tmp_path)
    edit(
        folder / "preprocessor_config.json",
        image_processor_type="LevitImageProcessor",
        size={"shortest_edge": 64},
        crop_size={"height": 64, "width": 64},
        do_center_crop=True,
    )
    with pytest.raises(graphport.VerificationError, match="preprocess"):
        graphport.convert(folder, out)


@pytest.mark.parametrize("name", ["runs/best.pt", "here/model"])
def test_a_mistyped_path_is_not_sought_on_the_hub(name, tmp_path):
    (tmp_path / "here").mkdir()
    assert "There is no file or folder" in cli(name, cwd=tmp_path, status=2).stderr
