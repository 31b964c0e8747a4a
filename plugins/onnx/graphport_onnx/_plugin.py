"""Declares ONNX files and bundles as sources, the task for plain tensors, passes and reducers."""

from collections.abc import Iterator

from graphport.plugin import (
    Claim,
    Exporter,
    Library,
    Loader,
    Pass,
    Reducer,
    Source,
    Task,
    deferred,
    hookimpl,
)
from graphport_onnx._options import FloatOptions, Int8Options, SimplifyOptions
from graphport_onnx.inputs import InputOptions, SizeOptions

GRAPHPORT_API = 1
GRAPHPORT_LAZY_IMPORTS = {"onnxsim": ("sympy",)}


def _claim_file(source: Source) -> Claim:
    path = source.path
    if path is None or not path.is_file():
        return Claim.NONE
    with path.open("rb") as file:
        start = file.read(3)
    # A model starts with its IR version (field 1), and then a text or message field.
    looks_right = (
        len(start) == 3 and start[0] == 0x08 and 0 < start[1] < 32 and start[2] in b"\x12\x1a:"
    )
    return Claim.GENERIC if path.suffix.lower() == ".onnx" or looks_right else Claim.NONE


def _claim_bundle(source: Source) -> Claim:
    path = source.path
    return Claim.GENERIC if path and (path / "manifest.json").is_file() else Claim.NONE


@hookimpl
def graphport_loaders() -> Iterator[Loader]:
    yield Loader(
        name="onnx",
        summary="any ONNX file",
        claim=_claim_file,
        load=deferred("graphport_onnx._sources:load_file"),
    )
    yield Loader(
        name="bundle",
        summary="a folder that graphport wrote",
        claim=_claim_bundle,
        load=deferred("graphport_onnx._sources:load_bundle"),
    )


@hookimpl
def graphport_tasks() -> Iterator[Task]:
    yield Task(
        name="tensors",
        summary="arrays in, arrays out",
        described_by=("graphport_onnx._tensors.description:TensorModel",),
        options=(SizeOptions, InputOptions),
        plan=deferred("graphport_onnx._tensors.plan:plan"),
        adapter=deferred("graphport_onnx._tensors.task:adapter"),
        meter=deferred("graphport_onnx._tensors.task:meter"),
    )


@hookimpl
def graphport_exporters() -> Iterator[Exporter]:
    yield Exporter(
        name="onnx",
        summary="narrows the axes and changes the opset of a network that is ONNX already",
        framework="onnx",
        export=deferred("graphport_onnx._export:export"),
        rounding_noise=deferred("graphport_onnx._noise:rounding_noise"),
        default=True,
    )


@hookimpl
def graphport_passes() -> Iterator[Pass]:
    yield Pass(
        name="simplify",
        summary="folds constants and fuses layers with onnxsim",
        options=(SimplifyOptions,),
        run=deferred("graphport_onnx._simplify:simplify"),
        scope="network",
    )
    yield Pass(
        name="exact-means",
        summary="averages large maps row by row, which rounds less",
        applies=lambda conversion: conversion.model.framework != "onnx",  # those stay as they are
        run=deferred("graphport_onnx._means:exact_means"),
        scope="network",
        order=60,
    )


@hookimpl
def graphport_reducers() -> Iterator[Reducer]:
    yield Reducer(
        name="fp16",
        summary="float16 inside, apart from layers that could overflow",
        options=(FloatOptions,),
        calibrate=deferred("graphport_onnx._precision.fp16:Fp16"),
        emulate=deferred("graphport_onnx._precision.fp16:emulate"),
        needs_samples=False,
        tolerance=0.05,
    )
    yield Reducer(
        name="bf16",
        summary="layers that read and write bfloat16",
        options=(FloatOptions,),
        calibrate=deferred("graphport_onnx._precision.bf16:Bf16"),
        emulate=lambda graph: graph,  # its casts do the rounding
        needs_samples=False,
        tolerance=0.2,
        min_opset=13,
    )
    yield Reducer(
        name="int8",
        summary="Q/DQ around convolutions and matrix products, with a scale for each channel",
        options=(FloatOptions, Int8Options),
        calibrate=deferred("graphport_onnx._precision.channels:calibrate"),
        needs_samples=True,
        tolerance=0.5,
        min_opset=13,
    )


@hookimpl
def graphport_libraries() -> Iterator[Library]:
    yield Library(
        name="onnxsim",
        summary="it simplifies graphs",
        distributions=("onnxsim",),
        load=deferred("graphport_onnx._simplify:import_onnxsim"),
    )
