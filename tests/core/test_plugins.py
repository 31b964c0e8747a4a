import json
import subprocess
import sys

import pytest

import graphport
from support.running import PROGRAM, cli, cli_json, operators, statuses

HEAD = "from graphport.plugin import *\nGRAPHPORT_API = 1\n"


def loader_source(name, claim):
    return f"""{HEAD}
def load(source, request):
    raise RequestError("{name} was chosen")
@hookimpl
def graphport_loaders():
    yield Loader(name="{name}", summary="", claim=lambda source: Claim.{claim}, load=load)
"""


def test_our_plugins_are_found_through_entry_points():
    listing = {plugin["name"]: plugin for plugin in cli_json("plugins")}
    assert {"torch", "onnx", "vision", "mmconfig", "scrfd", "onnxruntime", "timm"} <= set(listing)
    assert {plugin["status"] for plugin in listing.values()} == {"ok"}
    assert "backend:onnxruntime" in listing["onnxruntime"]["provides"]


@pytest.mark.parametrize(
    "arguments", [["--help"], ["plugins"], ["run", "--help"], ["scrfd2onnx", "--help"]]
)
def test_help_and_listing_import_no_framework(arguments, site):
    for name in ("torch", "timm", "onnx", "onnxruntime", "cv2", "mmcv"):
        (site / f"{name}.py").write_text(f"import os; os.write(2, b'imported {name}'); os._exit(9)")
    done = cli(*arguments)
    assert done.stdout
    assert "imported" not in done.stderr


def test_the_three_names_are_one_program_and_hints_use_the_typed_one():
    assert (
        "graphport run --help"
        in cli("run", program=PROGRAM.with_name("graphport"), status=2).stderr
    )
    assert "convert run --help" in cli("run", status=2, fresh=True).stderr
    assert (
        "-m graphport run --help"
        in cli("-m", "graphport", "run", program=sys.executable, status=2).stderr
    )


def test_installing_a_plugin_adds_its_flags(install):
    assert "--fault" not in cli("--help", "all").stdout
    install("lab", module="support.lab_plugin")
    assert " lab, " in cli("--help").stdout
    text = cli("--help", "lab").stdout
    assert "--fault" in text
    assert "[finished]" in text


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("def broken(:", "SyntaxError"),
        ("raise SystemExit(0)", "SystemExit"),
        ("import a_library_that_is_missing", "a_library_that_is_missing"),
        ("GRAPHPORT_API = 99", "GRAPHPORT_API is 99"),
        (HEAD + "@hookimpl\ndef graphport_bakends(): return []", "nearest is graphport_backends"),
        (HEAD + "def graphport_backends(): return []", "lacks the decorator"),
        ("import os; os._exit(0)", "ends the process (exit status 0)"),
        ("import ctypes; ctypes.string_at(0)", "ends the process (SIGSEGV)"),
        (HEAD + "@hookimpl\ndef graphport_backends(): return ['text']", "not a Backend"),
    ],
)
def test_a_broken_plugin_is_named_and_the_rest_work(install, source, problem, plain, out):
    install("faulty", source=source)
    crashes = "ends the process" in problem
    listing = {plugin["name"]: plugin for plugin in cli_json("plugins", fresh=crashes)}
    assert listing["faulty"]["status"] == "broken"
    assert problem in listing["faulty"]["problem"]
    assert listing["scrfd"]["status"] == "ok"
    if crashes:
        assert cli_json(plain, "-o", out, fresh=True)["verified"]
    else:
        assert graphport.convert(plain, out).verified


def test_a_plugin_can_be_switched_off(install, monkeypatch, plain, out):
    install("faulty", source="import os; os._exit(9)")
    monkeypatch.setenv("GRAPHPORT_DISABLE_PLUGINS", "faulty, graphport_openvino")
    assert {p["name"] for p in cli_json("plugins") if p["status"] == "off"} == {
        "faulty",
        "openvino",
    }
    assert graphport.convert(plain, out).verified
    with pytest.raises(graphport.UnavailableError, match="openvino is switched off"):
        graphport.convert(plain, out, backend="openvino")


def test_two_records_of_one_name_are_an_error_that_names_both(install, plain, out):
    install("rival", source=loader_source("onnx", "GENERIC"))
    with pytest.raises(graphport.RequestError, match="provided by graphport-onnx and rival"):
        graphport.convert(plain, out)
    assert {p["name"] for p in cli_json("plugins") if p["status"] == "broken"} == {"onnx", "rival"}


def test_a_flag_has_one_owner(install, plain, out):
    source = f"""{HEAD}
class Mine(Options):
    size: str = option("", "Mine too.")
@hookimpl
def graphport_passes():
    yield Pass(name="mine", summary="", options=(Mine,), run=lambda graph, conversion: graph)
"""
    install("rival", source=source)
    with pytest.raises(
        graphport.RequestError, match=r"--size is declared by graphport-[\w-]+ and rival"
    ):
        graphport.convert(plain, out, size=64)


def test_a_specific_claim_beats_a_generic_one(install, plain, out):
    install("zzz", source=loader_source("keen", "SPECIFIC"))
    with pytest.raises(graphport.RequestError, match="keen was chosen"):
        graphport.convert(plain, out)


def test_a_tie_between_loaders_points_to_the_flag(install, plain, out):
    install("aaa", source=loader_source("keen", "GENERIC"))
    with pytest.raises(graphport.RequestError, match=r"keen and onnx both(.|\n)*--loader"):
        graphport.convert(plain, out)
    assert graphport.convert(plain, out, loader="onnx").verified


def test_an_outside_backend_compiles_runs_and_is_verified(lab, out):
    summary = cli_json("toy:plain", "-o", out, "--backend", "card", "--backend", "onnxruntime")
    assert summary["verified"]
    assert {check["backend"] for check in summary["checks"]} == {None, "card", "onnxruntime"}
    assert (out / "card/model.card").read_bytes() == (out / "model.onnx").read_bytes()
    assert "card/model.card" in summary["files"]


def test_a_backend_that_cannot_run_here_is_never_called_verified(lab, monkeypatch, plain, out):
    monkeypatch.setenv("LAB_LACKS", "card")
    text = cli(plain, "-o", out, "--backend", "card").stdout
    assert "Not verified" in text
    assert "Verified" not in text
    assert "There is no card here" in text
    assert "Get a card" in cli("verify", out, status=3).stderr
    assert "Get a card" in cli("doctor").stdout
    monkeypatch.delenv("LAB_LACKS")
    assert cli_json("verify", out)["verified"]


def test_a_target_with_no_compiler_checks_what_it_can(lab, monkeypatch, out):
    graphport.convert("toy:plain", out, backend="card")
    monkeypatch.setenv("LAB_LACKS", "compiler")
    report = json.loads(cli("verify", out, "--json", status=3).stdout)
    found = {check["name"]: check["status"] for check in report["checks"]}
    assert (found["network"], found["results"], report["verified"]) == ("not run", "passed", False)
    with pytest.raises(graphport.UnavailableError, match="Get a compiler"):
        graphport.convert("toy:plain", out, backend="card")


def test_capabilities_shape_the_graph(lab, checkpoint, out):
    bundle = graphport.convert(checkpoint, out, backend="oldcard", size=96)
    assert "NonMaxSuppression" not in operators(bundle.model)
    assert (bundle.manifest.opset, statuses(bundle)["results"]) == (13, "passed")
    assert "outputs are decoded" in bundle.manifest.notes[0]
    for options, message in [
        ({"outputs": "final"}, "cannot take NMS"),
        ({"batch": "1..2"}, "fixed shapes only"),
        ({"opset": 17}, "--opset 13"),
    ]:
        with pytest.raises(graphport.RequestError, match=message):
            graphport.convert(checkpoint, out, backend="oldcard", **options)


def test_doctor_names_a_broken_library_and_two_builds_of_another(site, install, plain, out):
    (site / "timm.py").write_text("raise AssertionError('built for another torch')")
    install("opencv-contrib-python")
    found = {each["name"]: each for each in cli_json("doctor", status=1)["libraries"]}
    assert "built for another torch" in found["timm"]["detail"]
    assert "pip install --force-reinstall timm" in found["timm"]["fix"]
    assert "pip uninstall opencv-python-headless opencv-contrib-python" in found["cv2"]["fix"]
    assert found["onnxruntime"]["status"] == "ok"
    assert cli_json(plain, "-o", out)["verified"]


def test_running_a_bundle_imports_neither_torch_nor_onnx(detector):
    code = (
        "import sys, json, numpy, graphport\n"
        "found = graphport.load(sys.argv[1])(numpy.zeros((50, 50, 3), 'uint8'))\n"
        "print(json.dumps([len(found), [m for m in ('torch', 'onnx') if m in sys.modules]]))"
    )
    count, imported = json.loads(subprocess.check_output([sys.executable, "-c", code, detector]))
    assert count
    assert not imported
