"""A stand-in for Vastai's compiler. It checks its config as the vendor's examples have it."""

import os
import sys
from pathlib import Path

_PROGRAM = """
import json, os, pathlib, sys, zipfile
import yaml

command, file = sys.argv[1:]
assert command == "compile"
config = yaml.safe_load(pathlib.Path(file).read_text(encoding="utf-8"))
mood = os.environ.get("VAMC_MOOD")
print("compiling in", os.getcwd())
pathlib.Path("leftover.tmp").touch()
if mood == "hang":
    import subprocess
    helper = subprocess.Popen(["sleep", "600"])
    pathlib.Path(os.environ["LAB_PID_FILE"]).write_text(f"{helper.pid}\\n")
    helper.wait()
if mood == "fail":
    sys.exit("Operator Swish is not supported")
# Both ways of following a relative path must lead to the same file.
for base in (pathlib.Path(), pathlib.Path(file).resolve().parent):
    assert (base / config["frontend"]["checkpoint"]).is_file()
assert ("dataset" in config) == (config["backend"]["dtype"] == "int8")
files = []
if "dataset" in config:
    sampler = config["dataset"]["sampler"]
    files = sorted(pathlib.Path(config["dataset"]["path"]).glob("*." + sampler["suffix"]))
    assert len(files) == sampler["get_data_num"] > 0
for sample in files:
    keys = [name.removesuffix(".npy") for name in zipfile.ZipFile(sample).namelist()]
    assert keys == list(config["frontend"]["shape"])
folder = pathlib.Path(config["workspace"]["path"], config["name"])
folder.mkdir(parents=True)
(folder / "mod.json").write_text(json.dumps({"config": config, "samples": len(files)}))
(folder / "mod.so").write_text("" if mood == "lazy" else "code")
if mood != "lazy":
    (folder / "mod.params").write_text("weights")
"""


def put_on_path(folder, monkeypatch):
    program = Path(folder, "vamc")
    program.write_text(f"#!{sys.executable}\n{_PROGRAM}")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    return program
