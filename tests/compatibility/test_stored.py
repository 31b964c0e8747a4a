"""What users stored with format 1 must open in every later release. Never remake these files."""

import shutil

import numpy as np
import pytest

import graphport
from support import DATA, PHOTOS
from support.running import cli, cli_json, contents, forge
from support.samples import read_h5, read_npz

STORED = DATA / "format1"


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED, tmp_path / "stored")


def test_the_bundle_verifies_and_predicts_as_it_did(stored):
    assert cli_json("verify", stored / "bundle")["verified"]
    found = graphport.load(stored / "bundle")(stored / "photo.png")
    with np.load(stored / "detections.npz") as then:
        assert len(then["scores"]) > 1
        for name, values in then.items():
            np.testing.assert_allclose(getattr(found, name), values, atol=1e-3)
    assert contents(stored) == contents(STORED)


def test_the_recipe_converts_the_bundle_again(stored):
    cli("batch", stored / "recipe.toml")
    made = [graphport.Bundle(path) for path in sorted(stored.glob("out/bundle-*"))]
    assert [each.verified for each in made] == [True, True]
    assert [each.manifest.options["outputs"].value for each in made] == ["decoded", "raw"]


@pytest.mark.parametrize("name", ["tensorrt.h5", "vacc.h5", "vacc-npz"])
def test_a_calibration_set_is_read_whole(name, stored, out):
    graphport.write_dataset(stored / "bundle", out, format="vacc-npz", calibration=stored / name)
    samples = [each["images"] for each in read_npz(out)]
    np.testing.assert_array_equal(samples, read_h5(STORED / "vacc.h5", "calib_data/input"))
    assert len(samples) == 2


@pytest.mark.parametrize("command", [["verify"], ["run", PHOTOS[0]], ["inspect"], []])
def test_a_newer_format_asks_for_an_upgrade(command, stored):
    forge(stored / "bundle", lambda manifest: manifest.update(format_version=3, inputs="new"))
    error = cli(*command[:1], stored / "bundle", *command[1:], status=3, cwd=stored).stderr
    assert "has format 3" in error
    assert "Upgrade graphport" in error
