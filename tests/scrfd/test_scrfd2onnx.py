import os

import numpy as np
import onnx
import pytest

import graphport
from support import PHOTOS, scrfd
from support.running import cli, cli_json, declared, run_onnx

NAMES = [f"{kind}_{stride}" for kind in ("score", "bbox", "kps") for stride in (8, 16, 32)]


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "scrfd_0.5g_bnkps.py"
    path.write_text(scrfd.config_text(scrfd.model_config()))
    return path


def test_the_default_file_is_really_dynamic(config, checkpoint, tmp_path, capfd):
    (tmp_path / "onnx").mkdir()
    (tmp_path / "onnx/mine.txt").touch()
    assert "Verified" in cli("scrfd2onnx", config, checkpoint, cwd=tmp_path).stdout
    file = tmp_path / "onnx/scrfd_0.5g_bnkps.onnx"
    assert sorted(os.listdir(file.parent)) == ["mine.txt", file.name, f"{file.name}.manifest.json"]
    assert onnx.load(file).opset_import[0].version == 11
    shapes = declared(file)
    assert list(shapes) == ["input.1", *NAMES]
    assert (shapes["input.1"], shapes["kps_16"]) == (
        ["batch", 3, "height", "width"],
        ["batch", "rows_16", 10],
    )

    images = np.random.default_rng(0).uniform(-1, 1, (2, 3, 640, 640)).astype(np.float32)
    pair, second = run_onnx(file, images), run_onnx(file, images[1:])
    expected = [(2, rows, width) for width in (1, 4, 10) for rows in (12800, 3200, 800)]
    assert [array.shape for array in pair.values()] == expected
    for name in NAMES:
        np.testing.assert_allclose(pair[name][1], second[name][0], atol=1e-4)
    assert run_onnx(file, images[:, :, :320, :480].copy())["score_8"].shape == (2, 4800, 1)
    assert not capfd.readouterr().err, "ONNX Runtime warned of a shape"
    assert len(graphport.load(file)(PHOTOS[0]))


def test_a_fixed_shape_and_the_other_flags(config, checkpoint, tmp_path):
    flags = [
        "--shape",
        96,
        128,
        "--verify",
        "--show",
        "--input-img",
        PHOTOS[0],
        "--test-img",
        PHOTOS[1],
    ]
    flags += [
        "--mean",
        1,
        2,
        3,
        "--std",
        1,
        1,
        1,
        "--dataset",
        "coco",
        "--opset-version",
        11,
        "--max-drop",
        1,
    ]
    done = cli("scrfd2onnx", config, checkpoint, *flags, "--verbose", cwd=tmp_path)
    shapes = declared(tmp_path / "onnx/scrfd_0.5g_bnkps_shape96x128.onnx")
    assert (shapes["input.1"], shapes["bbox_8"]) == ([1, 3, 96, 128], [1, 384, 4])
    assert "= Conv <" in done.stdout
    assert "8 inputs" in done.stdout
    assert all(f"note: {flag}" in done.stderr for flag in ("--mean", "--dataset", "--max-drop"))


def test_rank_two_outputs(config, checkpoint, tmp_path):
    file = tmp_path / "a.b/old.onnx"
    report = cli_json(
        "scrfd2onnx",
        config,
        checkpoint,
        "--rank2",
        "--shape",
        -1,
        -1,
        "--output-file",
        file,
        "--no-verify",
    )
    assert not report["verified"]
    shapes = declared(file)
    assert (shapes["input.1"], shapes["score_32"]) == ([1, 3, "height", "width"], ["rows_32", 1])
    assert "single file" in cli("verify", file, status=2).stderr


def test_the_person_model_has_fifteen_rightly_named_outputs(tmp_path):
    name = "scrfd_crowdhuman_2.5g_bnkps"
    source = scrfd.save(
        tmp_path / "a.pth",
        scrfd.state_dict(scrfd.key_shapes(name), scrfd.GAINS[name]),
        scrfd.model_config(name),
    )
    (tmp_path / "person.py").write_text(scrfd.config_text(scrfd.model_config(name)))
    assert cli_json("scrfd2onnx", "person.py", source, "--shape", 256, "--rank2", cwd=tmp_path)[
        "verified"
    ]
    expected = [
        f"{kind}_{stride}" for kind in ("score", "bbox", "kps") for stride in (8, 16, 32, 64, 128)
    ]
    assert list(declared(tmp_path / "onnx/person_shape256x256.onnx"))[1:] == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--shape", 1, 2, 3], "one or two numbers"),
        (["--shape", "wide"], "invalid int value"),
        (["--verify", "--no-verify"], "not allowed with"),
        (["--opset-version", 9], "from 11 up"),
        (["--input-img", "missing.jpg"], "no file or folder missing.jpg"),
        (["--output-file", "scrfd_0.5g_bnkps.py"], "would replace the source"),
    ],
)
def test_bad_flags(flags, message, config, checkpoint, tmp_path):
    assert message in cli("scrfd2onnx", config, checkpoint, *flags, cwd=tmp_path, status=2).stderr
    assert os.listdir(tmp_path) == [config.name]


def test_advice_names_the_flags_of_this_command(checkpoint, tmp_path):
    model = scrfd.model_config()
    model["bbox_head"]["num_classes"] = 3
    (config := tmp_path / "other.py").write_text(scrfd.config_text(model))
    flags = ("--ignore-embedded-config",)
    said = cli("scrfd2onnx", config, checkpoint, *flags, cwd=tmp_path, status=2).stderr
    assert "SOURCE`, has --cfg-options." in " ".join(said.split())


def test_another_normalisation_is_folded_into_the_file(tmp_path):
    norm = {"mean": [100, 110, 120], "std": [50, 60, 70], "to_rgb": False}
    for name, stated in (("own", {"img_norm_cfg": norm}), ("usual", {})):
        (tmp_path / f"{name}.py").write_text(
            text := scrfd.config_text(scrfd.model_config(), **stated)
        )
        source = scrfd.save(tmp_path / f"{name}.pth", config=text)
        assert cli_json("scrfd2onnx", f"{name}.py", source, "--shape", 64, cwd=tmp_path)["verified"]
    rgb = np.random.default_rng(0).uniform(0, 255, (1, 3, 64, 64))
    mean, std = (np.reshape(norm[key], (3, 1, 1)) for key in ("mean", "std"))
    expected = run_onnx(
        tmp_path / "onnx/usual_shape64x64.onnx", np.float32((rgb[:, ::-1] - mean) / std)
    )
    actual = run_onnx(tmp_path / "onnx/own_shape64x64.onnx", np.float32((rgb - 127.5) / 128))
    for name in NAMES:
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-3)
