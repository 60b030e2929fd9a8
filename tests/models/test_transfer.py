import os
import re

import pytest
import timm
import torch
from safetensors.torch import save_file

import repyolo
from repyolo import UserError, load_model
from repyolo.models.checkpoints.imagenet import backbone_tensors, load_backbone
from repyolo.models.checkpoints.transfer import transfer
from repyolo.models.common import RepVGG
from repyolo.models.fusion import HEAD
from repyolo.options import TrainOptions
from repyolo.training.model_setup import starting_model
from repyolo.utils.datasets import Dataset
from tests.helpers import narrow_model, randomise


@torch.no_grad()
def test_head_rows_follow_class_names():
    source, target = (
        narrow_model("yolov7-w6", ["cat", "dog", "owl"]),
        narrow_model("yolov7-w6", ["owl", "new", "x", "cat"], seed=1),
    )
    source.head.anchors *= 2
    report = transfer(source, target, "old.pt")
    assert (report.fresh, report.kept_classes, report.new_classes) == ([], ["owl", "cat"], ["new", "x"])
    x = torch.rand(1, 3, 64, 64)
    torch.testing.assert_close(target(x)[..., [0, 1, 2, 3, 4, 5, 8]], source(x)[..., [0, 1, 2, 3, 4, 7, 5]])


@torch.no_grad()
def test_deploy_form_fills_a_training_model_and_says_what_is_fresh():
    source, target = narrow_model("yolov7-w6"), narrow_model("yolov7-w6", seed=1)
    HEAD.apply(source)
    report = transfer(source, target, "old.pt")
    assert {name.split(".")[1] for name in report.fresh} == {"118", "119", "120", "121", "122"}
    assert "starting fresh: model.118" in str(report)
    x = torch.rand(1, 3, 64, 64)
    torch.testing.assert_close(target(x), source(x))


def test_fused_weights_cannot_be_fine_tuned():
    with pytest.raises(UserError, match=r"old\.pt: these weights are fused"):
        transfer(narrow_model("repyolo-n").fuse(), narrow_model("repyolo-n"), "old.pt")


@pytest.mark.parametrize("name", ["A0", "B1g4", "D2se"])
@torch.no_grad()
def test_features_equal_timms(name):
    theirs, ours = randomise(timm.create_model(f"repvgg_{name.lower()}")), RepVGG(name).eval()
    load_backbone(ours, backbone_tensors(theirs.state_dict()), name)
    x = torch.randn(1, 3, 64, 64)
    expected = theirs.forward_intermediates(x, intermediates_only=True)[-4:]
    for _ in ("unfused", "fused"):
        for found, wanted in zip(ours(x), expected, strict=True):
            assert (found - wanted).abs().max() < 1e-4 * wanted.abs().max()
        ours.fuse()


def authors_name(name):
    name = re.sub(r"^stages\.(\d)", lambda match: f"stage{int(match[1]) + 1}", name).replace("stem", "stage0")
    return "module." + name.replace("conv_kxk", "rbr_dense").replace("conv_1x1", "rbr_1x1").replace(
        "identity", "rbr_identity"
    )


@pytest.mark.parametrize("source", ["a0.safetensors", "authors.pth", "timm/repvgg_a0.rvgg_in1k"])
@torch.no_grad()
def test_detector_feeds_its_imagenet_backbone_normalised_images(source, monkeypatch):
    theirs = randomise(timm.create_model("repvgg_a0"))
    save_file(theirs.state_dict(), "a0.safetensors")
    torch.save(
        {"state_dict": {authors_name(name): tensor for name, tensor in theirs.state_dict().items()}}, "authors.pth"
    )
    files = {("timm/repvgg_a0.rvgg_in1k", "model.safetensors"): "a0.safetensors"}
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *key: files[key])
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "0")

    model = starting_model(TrainOptions(weights=source), Dataset("", ["a"], [0], {}, []), 0).model
    assert (os.environ["HF_HUB_DISABLE_TELEMETRY"] == "1") == source.startswith("timm/")
    seen, x = [], torch.rand(1, 3, 64, 64)
    model.model[0].register_forward_hook(lambda *call: seen.append(call[-1][-1]))
    model.eval()(x)
    mean, std = (torch.tensor(theirs.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    torch.testing.assert_close(seen[0], theirs.forward_features((x - mean) / std), rtol=1e-4, atol=1e-4)


def test_imagenet_start_survives_training_and_export(quick):
    save_file(timm.create_model("repvgg_a0").state_dict(), "a0.safetensors")
    with pytest.raises(UserError, match="not the size of RepVGG"):
        repyolo.train(**quick, weights="a0.safetensors")
    best = repyolo.train(**quick | {"cfg": "", "epochs": 1}, weights="a0.safetensors", freeze=1) / "weights" / "best.pt"
    fused, _ = repyolo.export(weights=best, format=["pt", "torchscript"], uint8=True, bgr=True)
    assert load_model(fused).cfg["normalize"]
