import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.ops import batched_nms, complete_box_iou_loss, distance_box_iou_loss, generalized_box_iou_loss

from repyolo.utils.boxes import IOU_KINDS, complete_iou, to_corners
from repyolo.utils.nms import Suppression


@settings(max_examples=40)
@given(st.integers(0, 999), st.integers(0, 400), st.integers(1, 60), st.booleans(), st.booleans())
def test_suppression_equals_torchvisions(seed, count, max_det, agnostic, multi_label):
    torch.manual_seed(seed)
    decoded = torch.cat([60 * torch.rand(count, 2) - 10, 20 + 30 * torch.rand(count, 2), torch.rand(count, 4)], 1)
    scores = decoded[:, 5:] * decoded[:, 4:5]
    eligible = (scores > 0.2) & (multi_label | (scores == scores.amax(1, keepdim=True)))
    rows, classes = eligible.nonzero(as_tuple=True)
    expected = torch.column_stack([to_corners(decoded[rows]), scores[rows, classes], classes])
    kept = batched_nms(expected[:, :4].double(), expected[:, 4].double(), classes * (not agnostic), 0.5)[:max_det]
    found = Suppression(0.2, 0.5, max_det, agnostic=agnostic, multi_label=multi_label)(decoded.numpy())
    np.testing.assert_array_equal(found, expected[kept].numpy())


@pytest.mark.parametrize(("classes", "expected"), [([1], [1]), ([0, 1], [0, 1]), ([], [])])
def test_class_filter(classes, expected):
    decoded = torch.tensor([[10, 10, 4, 4, 1, 0.9, 0.1], [50, 50, 4, 4, 1, 0.1, 0.8]])
    assert Suppression(classes=classes)(decoded.numpy())[:, 5].tolist() == expected


def test_complete_iou_and_its_gradient_equal_torchvisions():
    first, second = to_corners(1 + 40 * torch.rand(2, 200, 4, generator=torch.manual_seed(0)).double())
    first.requires_grad_()
    ours, theirs = 1 - complete_iou(first, second), complete_box_iou_loss(first, second)
    torch.testing.assert_close(*((loss, *torch.autograd.grad(loss.sum(), first)) for loss in (ours, theirs)))


@pytest.mark.parametrize(("name", "reference"), [("giou", generalized_box_iou_loss), ("diou", distance_box_iou_loss)])
def test_other_ious_equal_torchvisions(name, reference):
    first, second = to_corners(1 + 40 * torch.rand(2, 200, 4, generator=torch.manual_seed(0)).double())
    torch.testing.assert_close(1 - IOU_KINDS[name](first, second), reference(first, second))


def test_eiou_and_siou_by_hand():
    first, second = torch.tensor([0, 0, 4, 2.0]), torch.tensor([2, 0, 4, 4.0])  # IoU 1/3; centres 1, 1 apart in 4 x 4
    assert float(IOU_KINDS["eiou"](first, second)) == pytest.approx(1 / 3 - 2 / 32 - 1 / 4 - 1 / 4)
    assert float(IOU_KINDS["siou"](first, second)) == pytest.approx(
        1 / 3 - (1 - np.exp(-1 / 16)) - (1 - np.exp(-0.5)) ** 4
    )
