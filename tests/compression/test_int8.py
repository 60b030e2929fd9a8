import importlib.util
import os
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch

import repyolo
from repyolo import load_model
from repyolo.compression.rounding import balanced
from repyolo.compression.simulation import RoundingConv2d, most_sensitive_first, simulate_int8
from repyolo.formats.agreement import probe_images
from repyolo.models.checkpoints.native import save_checkpoint
from tests.helpers import ROOT, history, narrow_model

NEEDS = {"onnx": "onnxruntime", "openvino": "nncf", "tflite": "litert_torch"}
FORMATS = [name for name, module in NEEDS.items() if importlib.util.find_spec(module)]
OLD = {"format": "onnx", "opset": 17}  # its exporter takes a fraction of the time


def spoil(weights):
    """The same function, but one channel that the third convolution reads dwarfs the rest."""
    model = load_model(weights).fuse()
    _, writer, reader, *_ = (module for module in model.modules() if isinstance(module, torch.nn.Conv2d))
    with torch.no_grad():
        writer.weight[0], writer.bias[0] = 0, 3000
        reader.weight[:, 0] = 0
    save_checkpoint(model, weights)
    return model


def test_int8_keeps_the_ap_that_it_prints(best, shapes, said, tmp_path):
    written = repyolo.export(weights=best, format=FORMATS, int8=True, data=shapes, max_drop=0.03)
    files = {"onnx": "best.int8.onnx", "openvino": "best_int8_openvino", "tflite": "best.int8.tflite"}
    assert [path.name for path in written] == [files[name] for name in FORMATS]
    assert len(os.listdir(best.parent)) == 1 + len(FORMATS)
    printed = re.findall(r"Wrote .* AP (\S+) in float, (\S+) in INT8", said())
    plain, *rows = repyolo.validate(weights=[best, *written], data=shapes, device="cpu")["models"]
    for row, (before, after) in zip(rows, printed, strict=True):
        assert (float(before), float(after)) == pytest.approx((plain["ap"], row["ap"]), abs=0.001)
        assert row["ap"] >= 0.97 * plain["ap"]
        assert row["precision"] == "int8"
    for file in (path for path in best.parent.rglob("*") if path.is_file()):
        assert not any(
            str(local).encode() in file.read_bytes() for local in (ROOT, tmp_path, shapes.parent, sys.prefix)
        )


def test_the_onnx_graph_is_what_tensorrt_takes_and_decodes_in_float(best, shapes):
    options = {"uint8": True, "end2end": True, "batch_size": 2, "max_drop": 0.2}
    (path,) = repyolo.export(weights=best, int8=True, data=shapes, **options, **OLD)
    graph = onnx.load(path).graph
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    pairs = [node for node in graph.node if node.op_type.endswith("uantizeLinear")]
    assert all(constants[node.input[2]].dtype == np.int8 and not constants[node.input[2]].any() for node in pairs)
    kernels = [node for node in pairs if node.input[0] in constants]
    assert len(kernels) == sum(node.op_type == "Conv" for node in graph.node) - 3
    assert all(len(constants[node.input[1]]) == len(constants[node.input[0]]) for node in kernels)
    first = next(load_model(best).fuse().parameters()).detach() / 255
    np.testing.assert_allclose(
        constants[kernels[0].input[0]] * constants[kernels[0].input[1]][:, None, None, None], balanced(first), rtol=1e-4
    )
    decoded = set()
    for node in graph.node:
        if node.op_type == "Sigmoid" or decoded.intersection(node.input):
            decoded.update(node.output)
    assert decoded
    assert not any(node.input[0] in decoded for node in pairs)


def test_openvino_does_not_overflow_without_vnni(best, shapes):
    pytest.importorskip("nncf")
    model = load_model(best).fuse()
    kernel = next(model.parameters()).data
    kernel[0] = kernel[0].abs().max() / 8  # every weight at its channel's peak: the largest sums there can be
    save_checkpoint(model, best)
    (path,) = repyolo.export(weights=best, int8=True, data=shapes, format="openvino", uint8=True, max_drop=0.9)
    code = (
        "import sys, numpy as np; from repyolo.formats.runtimes import open_runtime; "
        "runtime = open_runtime(sys.argv[1]); "
        "np.save(sys.argv[2], runtime(np.full((1, runtime.metadata.height, runtime.metadata.width, 3), 250, np.uint8)))"
    )
    for isa in ("AVX2", "ALL"):
        environment = os.environ | {"ONEDNN_MAX_CPU_ISA": isa, "PYTHONPATH": str(ROOT)}
        subprocess.run([sys.executable, "-c", code, path, isa], env=environment, check=True)
    assert np.abs(np.load("AVX2.npy") - np.load("ALL.npy"))[..., 4:].mean() < 0.005


@pytest.mark.parametrize("name", FORMATS)
def test_sensitive_layers_return_to_float(name, best, shapes, said):
    assert most_sensitive_first(spoil(best), list(probe_images(160, 160, 4)[:, None]))[0] == 2
    repyolo.export(weights=best, int8=True, data=shapes, max_drop=0.1, format=name)
    assert "too much lost" in said()
    assert re.search(r"Wrote .* with the \d+ most sensitive", said())


def test_an_ap_that_cannot_be_kept_writes_nothing(best, shapes, refusal, monkeypatch):
    spoil(best)
    monkeypatch.setattr("repyolo.compression.int8.most_sensitive_first", lambda *_: [-1, -2])
    message = refusal("export", "--weights", best, "--int8", "--data", shapes, "--opset", 17, status=1)
    assert "--max-drop allows 1.00%" in message
    assert os.listdir(best.parent) == ["best.pt"]


def test_qat_writes_a_fused_model_that_resumes_and_quantises(best, trained_run, shapes):
    run = repyolo.train(data=shapes, weights=best, qat=True, epochs=2, plots=False, device="cpu")
    assert float(history(run)[-1]["ap"]) > 0.9 * float(history(trained_run)[-1]["ap"])
    assert len(history(repyolo.train(resume=True, epochs=3))) == 3
    tuned = load_model(run / "weights" / "best.pt")
    assert tuned.fused
    assert not torch.equal(next(tuned.parameters()), next(load_model(best).fuse().parameters()))
    repyolo.export(weights=run / "weights" / "best.pt", int8=True, data=shapes, max_drop=0.1, **OLD)


def test_mistakes(best, shapes, refusal):
    export = ("export", "--weights", best)
    assert "--int8 needs --data" in refusal(*export, "--int8")
    assert "--data has no effect without --int8" in refusal(*export, "--data", shapes)
    export += ("--int8", "--data", shapes)
    assert "--int8 does not apply to ncnn" in refusal(*export, "--format", "ncnn")
    assert "--int8 contradicts --no-fuse" in refusal(*export, "--no-fuse")
    assert "--max-drop 1.0: must be from 0 to 0.9" in refusal(*export, "--max-drop", 1)
    blind = narrow_model("repyolo-n", load_model(best).names)
    for conv in blind.head.m:
        conv.bias.data.fill_(-30)
    save_checkpoint(blind, best)
    assert "has an AP of 0" in refusal(*export, "--opset", 17)


@pytest.mark.parametrize(("target", "rounds_head"), [("onnx", False), ("tflite", False), ("openvino", True)])
def test_qat_rounds_the_head_only_where_the_format_does(target, rounds_head):
    model = narrow_model("repyolo-n").fuse()
    simulate_int8(model, target)
    assert any(isinstance(module, RoundingConv2d) for module in model.model[0].modules())
    assert any(isinstance(module, RoundingConv2d) for module in model.head.modules()) == rounds_head
