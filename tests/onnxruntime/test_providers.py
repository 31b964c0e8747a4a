import os
import subprocess
import sys

import onnxruntime
import pytest

import graphport
from support.running import cli

PROVIDERS = onnxruntime.get_available_providers()


@pytest.mark.skipif("CUDAExecutionProvider" in PROVIDERS, reason="this build has CUDA")
def test_a_provider_that_this_build_lacks(plain, out, detector):
    assert "onnxruntime-gpu" in cli(plain, "-o", out, "--provider", "cuda", status=3).stderr
    assert not out.exists()
    with pytest.raises(graphport.UnavailableError, match="no CUDAExecutionProvider"):
        graphport.load(detector, provider="CUDAExecutionProvider")


def test_a_provider_that_does_not_exist(plain, out):
    with pytest.raises(graphport.RequestError, match="no execution provider 'abacus'"):
        graphport.convert(plain, out, provider="abacus")


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_provider_that_does_not_start_is_an_error(plain, out, monkeypatch):
    # As with onnxruntime-gpu and no driver: it is listed, and the session comes up on the CPU.
    real = onnxruntime.InferenceSession
    monkeypatch.setattr(
        onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider", *PROVIDERS]
    )
    asked = []

    def on_the_cpu(model, sess_options=None, providers=None, **others):
        asked.append(providers)
        return real(model, sess_options, providers=["CPUExecutionProvider"])

    monkeypatch.setattr(onnxruntime, "InferenceSession", on_the_cpu)
    with pytest.raises(graphport.UnavailableError, match="could not be started"):
        graphport.convert(
            plain, out, provider="cuda", provider_option="device_id=1", simplify=False
        )
    assert asked[-1] == [("CUDAExecutionProvider", {"use_tf32": "0", "device_id": "1"})]


@pytest.mark.skipif(
    "AzureExecutionProvider" not in PROVIDERS
    or not hasattr(onnxruntime.InferenceSession, "get_provider_graph_assignment_info"),
    reason="needs a provider that takes no standard operator, and a runtime that tells",
)
def test_a_provider_that_takes_no_node_is_an_error_and_the_bundle_remembers_it(plain, out):
    with pytest.raises(graphport.UnavailableError, match="all would run on the CPU"):
        graphport.convert(plain, out, provider="azure")
    graphport.convert(plain, out, provider="azure", verify=False)
    with pytest.raises(graphport.UnavailableError, match="all would run on the CPU"):
        graphport.load(out)
    graphport.load(out, provider="cpu", threads=1).close()


@pytest.mark.skipif(
    "CUDAExecutionProvider" not in PROVIDERS, reason="needs onnxruntime-gpu and a GPU"
)
def test_on_a_gpu(checkpoint, out):
    assert graphport.convert(checkpoint, out, provider="cuda", batch="dynamic").verified


@pytest.mark.parametrize(
    "call", ["graphport.load(sys.argv[1])", "graphport.convert(sys.argv[2], sys.argv[3])"]
)
def test_telemetry_is_off_before_the_runtime_starts(call, detector, plain, out):
    code = f"""
import os, sys, graphport
def watch(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
        os._exit(0)
sys.addaudithook(watch)
{call}
"""
    environment = {k: v for k, v in os.environ.items() if k != "ORT_DISABLE_TELEMETRY"}
    printed = subprocess.check_output(
        [sys.executable, "-c", code, detector, plain, out], env=environment
    )
    assert printed.strip() == b"1"
