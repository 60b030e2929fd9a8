"""What only CUDA, MPS, Windows or a container does, played by stand-ins."""

import contextlib
import os
import shutil
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import repyolo
from repyolo import Predictor, UserError
from repyolo.evaluation import scoring, speed
from repyolo.formats.runtimes import cuda_graphs, pytorch
from repyolo.formats.runtimes.base import Runtime
from repyolo.training import ranks, trainer
from repyolo.training.batch_fitting import automatic_batch_size
from repyolo.utils.datasets import batches
from repyolo.utils.nms import Suppression
from repyolo.utils.system import machine
from tests.datasets import forms
from tests.helpers import assert_same_weights, history, narrow_model


class Graph(TorchDispatchMode):
    """Records what runs on its stream's device, and on replay writes each result where it went the first time."""

    def __init__(self):
        super().__init__()
        self.recorded = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.recorded.append((func, args, kwargs or {}, result))
        return result

    def replay(self):
        for func, args, kwargs, result in self.recorded:
            result.copy_(func(*args, **kwargs))


@pytest.fixture
def two_gpus(monkeypatch):
    """As in torch, a capture without a stream takes that of the first GPU, and records nothing of another's work."""
    state = SimpleNamespace(current=0, records=True)

    @contextlib.contextmanager
    def device(chosen):
        state.current = chosen.index
        yield
        state.current = 0

    def graph(graph, stream=0, **_):
        return graph if state.records and stream == state.current == 1 else contextlib.nullcontext()

    for name, value in {"device": device, "graph": graph, "CUDAGraph": Graph, "Stream": lambda one: one.index}.items():
        monkeypatch.setattr(torch.cuda, name, value)
    return state


@pytest.mark.parametrize("records", [True, False])
def test_a_graph_on_a_second_gpu_follows_its_input_or_is_not_used(two_gpus, records):
    two_gpus.records = records
    replayer = cuda_graphs.Replayer(lambda x: x.sin() * 2, torch.device("cuda", 1))
    inputs = [torch.zeros(3), torch.zeros(3), *torch.rand(3, 3)]
    torch.testing.assert_close([replayer(x) for x in inputs], [x.sin() * 2 for x in inputs])
    assert replayer.replayed == records


@pytest.mark.usefixtures("two_gpus")
def test_the_timed_shape_gets_a_graph_whatever_was_scored_before():
    replayer = cuda_graphs.Replayer(torch.sin, torch.device("cuda", 1))
    for size in sorted([*range(1, 6)] * 3):
        replayer(torch.ones(size))
    assert not replayer.replayed
    replayer.forget_shapes()
    for _ in range(3):
        replayer(torch.ones(5))
    assert replayer.replayed


def test_val_clears_the_graphs_before_timing_and_says_what_ran(best, monkeypatch, said):
    monkeypatch.setattr(speed, "SECONDS_TO_COMPARE", 0)
    replayer = type("Replayer", (), {"__call__": lambda self, x: self.run(x), "replayed": False})
    replayer.forget_shapes = lambda self: vars(self).update(replayed=True)
    real = pytorch.TorchRuntime.__init__

    def with_replayer(self, *given):
        real(self, *given)
        self._replayer = replayer()
        self._replayer.run = self._run

    monkeypatch.setattr(pytorch.TorchRuntime, "__init__", with_replayer)
    repyolo.validate(weights=best, device="cpu")
    assert "float32 cpu as a CUDA graph" in said()


@pytest.mark.usefixtures("two_gpus")
@pytest.mark.skipif(not hasattr(torch.backends.cudnn, "conv"), reason="an older torch")
def test_float32_is_not_tf32_and_the_hosts_setting_returns():
    conv, seen = torch.backends.cudnn.conv, []
    before = conv.fp32_precision
    cuda_graphs.Replayer(lambda x: seen.append(conv.fp32_precision) or x, torch.device("cuda", 1))(torch.ones(1))
    assert (seen, conv.fp32_precision) == (["ieee"], before)
    assert before != "ieee"


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("classes", [None, [0, 2]])
def test_choosing_rows_on_the_device_changes_no_detection(multi_label, classes, monkeypatch):
    monkeypatch.setattr("repyolo.utils.nms.MAX_CANDIDATES", 1)
    decoded = torch.rand(2, 900, 8, generator=torch.Generator().manual_seed(0)) * torch.tensor([99.0] * 4 + [1] * 4)
    suppression = Suppression(0.05, 0.3, 20, classes, multi_label=multi_label)
    found = pytorch.OnTorchDevice.suppress_decoded(SimpleNamespace(device="cuda"), decoded, suppression)
    for rows, image in zip(found, decoded.numpy(), strict=True):
        np.testing.assert_array_equal(rows, suppression(image))


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_onnx_runtimes_fall_back_to_the_cpu_is_not_called_a_gpu(best, monkeypatch, said):
    (exported,) = repyolo.export(weights=best, format="onnx", uint8=True)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    assert Predictor(exported).runtime.device == "cpu"
    assert "could not start on the GPU" in said()
    with pytest.raises(UserError, match="could not start on the GPU"):
        Predictor(exported, device=0)
    # TensorRT can do nothing else with bytes.
    assert [node.op_type for node in onnx.load(exported).graph.node if "images" in node.input] == ["Cast"]


@pytest.mark.parametrize(
    ("images", "is_published", "gpus", "fits", "expected"),
    [
        (118_000, False, 8, None, 128),
        (118_000, True, 1, None, 16),
        (118_000, True, 8, None, 64),
        (118_000, True, 4, 128, 64),
        (118_000, True, 1, 5, 5),
        (448, False, 1, None, 8),
        (448, False, 8, None, 32),
        (4800, False, 4, 128, 300),
    ],
)
def test_the_automatic_batch_feeds_each_gpu_and_keeps_the_recipes_step(images, is_published, gpus, fits, expected):
    assert automatic_batch_size(images, is_published, gpus, fits) == expected


def test_validation_in_training_keeps_to_the_batch_size(quick, monkeypatch):
    sizes, real = [], scoring.batches_by_canvas
    monkeypatch.setattr(Runtime, "batch_size", lambda *_: 32)
    monkeypatch.setattr(scoring, "batches_by_canvas", lambda boxes, size: sizes.append(size) or real(boxes, size))
    repyolo.train(**quick)
    assert sizes == [4, 4]


def test_ranks_wait_for_a_download_outside_nccl_and_exchange_no_objects_in_a_step(quick, monkeypatch):
    events = []

    def gather(values, value, group):
        events.append(group)
        values[:] = [value] * 2

    for name, value in {"RANK": "0", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    for name in ("init_process_group", "destroy_process_group", "broadcast", "broadcast_object_list"):
        monkeypatch.setattr(ranks.dist, name, lambda *_, **__: None)
    monkeypatch.setattr(ranks.dist, "get_rank", lambda: 0)
    monkeypatch.setattr(
        ranks.dist, "new_group", lambda backend, timeout: events.append("met") or (backend, timeout.days)
    )
    monkeypatch.setattr(ranks.dist, "all_gather_object", gather)
    monkeypatch.setattr(ranks.dist, "all_reduce", lambda _: events.append("step"))
    monkeypatch.setattr("repyolo.training.step.DistributedDataParallel", lambda model, **_: model)
    monkeypatch.setattr("repyolo.training.job.download_dataset", lambda _: events.append("download"))
    repyolo.train(**quick | {"epochs": 1}, download=True)
    assert events == ["met", "download", ("gloo", 2), "step", "step", "step", ("gloo", 2)]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits shared memory")
def test_little_shared_memory_changes_no_result(quick, monkeypatch, said):
    roomy = repyolo.train(**quick, workers=1)
    assert "shm-size" not in said()
    monkeypatch.setattr(batches.shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    monkeypatch.setattr(torch.UntypedStorage, "_share_fd_cpu_", lambda _: os._exit(1))  # it would be in a worker
    assert_same_weights(repyolo.train(**quick, workers=1), roomy)
    assert "shm-size" in said()


def test_a_mac_uses_its_gpu_and_never_channels_last(monkeypatch):
    real_ones, real_to = torch.ones, torch.nn.Module.to
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(machine.platform, "machine", lambda: "arm64")
    model = narrow_model("repyolo-n")
    monkeypatch.setattr(torch, "ones", lambda size, device: real_ones(size))
    mps = machine.select_device()
    assert mps.type == "mps"
    monkeypatch.setattr(torch, "ones", lambda size, device: real_ones(-1))  # a virtual Mac's has no memory
    assert machine.select_device().type == "cpu"

    monkeypatch.setattr(pytorch, "to_device", lambda tensor, _: tensor)
    monkeypatch.setattr(torch.nn.Module, "to", lambda self, _, **layout: real_to(self, **layout))
    assert pytorch.to_input(torch.zeros(2, 8, 8, 3, dtype=torch.uint8), mps).is_contiguous()
    assert all(parameter.is_contiguous() for parameter in model.place(mps).parameters())


def test_an_nvidia_card_with_a_cpu_only_torch_is_mentioned(monkeypatch, said):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(shutil, "which", lambda name: name)
    machine._mention_idle_card.cache_clear()
    machine.select_device()
    assert "This build of torch has no CUDA" in said()
    with pytest.raises(UserError, match="has no CUDA"):
        machine.select_device("0")


def test_results_csv_may_be_open_in_excel(quick, monkeypatch):
    real, is_open, spare = Path.replace, [], []

    def replace(self, target):
        if target.name == "results.csv" and is_open == [True]:
            raise PermissionError(13, "Access is denied")
        return real(self, target)

    def on_epoch(_):
        is_open.append(True)
        spare.append(Path("runs/train/exp/results.latest.csv").exists())

    monkeypatch.setattr(Path, "replace", replace)
    assert len(history(repyolo.train(**quick | {"epochs": 3}, on_epoch=on_epoch))) == 3
    assert spare == [False, True, False]


def test_the_resume_command_is_quoted_for_windows(quick, monkeypatch):
    monkeypatch.setattr(trainer, "sys", SimpleNamespace(platform="win32", argv=["train.py"]))
    monkeypatch.setattr(trainer.Trainer, "_revise_plan", lambda self, _: vars(self).update(_stop_asked=True))
    with pytest.raises(UserError, match=r'python train\.py --resume "my runs.exp.weights.last\.pt"$'):
        repyolo.train(**quick, project="my runs")


def test_cocos_test_split_gives_the_zip_that_its_server_takes(best, shapes, said, monkeypatch):
    monkeypatch.setattr(speed, "SECONDS_TO_COMPARE", 0)
    truth = forms.read_truth(shapes)
    forms.coco(truth, Path("coco"))
    unlabelled = {image: [] for image in truth["val"]}
    forms.coco_files(unlabelled, Path("coco/annotations/image_info_test-dev2017.json"), Path("coco/test2017"))
    row = repyolo.validate(weights=best, data="data/coco.yaml", task="test")["models"][1]
    with zipfile.ZipFile(row["submission"]) as archive:
        assert archive.read("detections_test-dev2017_fused_results.json") == Path(row["predictions"]).read_bytes()
    assert "detections_test-dev2017_fused_results.zip" in said()
