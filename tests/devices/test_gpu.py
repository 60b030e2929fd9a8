import copy

import pytest
import torch

import repyolo
from repyolo import Predictor, load_model
from repyolo.formats.agreement import HALF_TOLERANCE, Difference, probe_images
from repyolo.formats.runtimes.pytorch import TorchRuntime, reference_output
from repyolo.training import step
from tests.helpers import assert_same_boxes, history, narrow_cfg

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_training_learns_and_resumes(shapes, tmp_path, monkeypatch, half):
    monkeypatch.setattr(step, "native_half", lambda _: half)
    run = repyolo.train(
        data=shapes, cfg=narrow_cfg("repyolo-n", tmp_path, 0.5), img_size=160, epochs=30, batch_size=8, device=0
    )
    assert float(history(run)[-1]["ap50"]) > 0.8
    assert len(history(repyolo.train(resume=True, epochs=31, device=0))) == 31


@pytest.mark.parametrize("options", [{"compile": True}, {"batch_size": -1}, {"hyp": "hyp.scratch.p5"}], ids=str)
def test_training_options(quick, options):
    assert float(history(repyolo.train(**quick | {"device": 0} | options))[-1]["box_loss"]) > 0


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus(quick):
    assert len(history(repyolo.train(**quick | {"device": "0,1"}, sync_bn=True))) == 2


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_cuda_graphs_replay_with_new_input(best, precision):
    model = load_model(best)
    runtime = TorchRuntime(copy.deepcopy(model).fuse(), torch.device("cuda", 0), precision)
    for images in probe_images(160, 128, 6)[:, None]:
        assert Difference.between(runtime(images), reference_output(model, images)).within(HALF_TOLERANCE)
    assert "as a CUDA graph" in runtime.describe()


@pytest.mark.parametrize("options", [{}, {"fp16": True, "dynamic": True}], ids=str)
def test_tensorrt(best, shapes, options):
    pytest.importorskip("tensorrt")
    (engine,) = repyolo.export(weights=best, format="engine", img_size=[128, 160], **options)
    image = shapes.parent / "images" / "val" / "val0001.jpg"
    assert_same_boxes(Predictor(engine)(image).xyxy, Predictor(best, device="cpu")(image).xyxy, pixels=2)
