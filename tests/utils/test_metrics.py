from dataclasses import replace

import numpy as np
import pytest

from repyolo.utils import curves
from repyolo.utils.datasets.records import CROWD, DIFFICULT, IGNORED_REGION, ORDINARY, corners_of
from repyolo.utils.matching import match
from repyolo.utils.metrics import Caps, Scorer
from tests.helpers import rows, split_of

EVALUATORS = ["hotcoco", "pycocotools"]


@pytest.mark.parametrize("seed", range(5))
def test_evaluators_agree(seed):
    random = np.random.default_rng(seed)
    kinds = [ORDINARY] * 6 + [CROWD, DIFFICULT]
    split = split_of(
        *([(random.uniform(5, 150, 4), random.integers(3), random.choice(kinds)) for _ in range(n)] for n in range(12))
    )
    found = []
    for index in range(len(split)):
        boxes = split.boxes_of(index).repeat(3)
        corners = corners_of(boxes) + random.uniform(-8, 8, (len(boxes), 1)) + random.uniform(-2, 2, (len(boxes), 4))
        found.append(np.column_stack([corners, random.random(len(boxes)).round(1), boxes["cls"]]).astype(np.float32))
    fast, reference = (Scorer(split, 4, evaluator)(found) for evaluator in EVALUATORS)
    assert 0.1 < reference.ap < 0.9
    assert fast.figures == pytest.approx(reference.figures, abs=1e-12)
    np.testing.assert_allclose(fast.class_ap, reference.class_ap, atol=1e-12)


@pytest.mark.parametrize("evaluator", EVALUATORS)
def test_nothing_found_scores_zero_and_difficult_objects_are_neutral(evaluator):
    score = Scorer(split_of([((0, 0, 50, 50), 0, ORDINARY), ((100, 100, 50, 50), 0, DIFFICULT)]), 1, evaluator)
    assert (score([rows()]).ap, score([rows()]).figures["ap_small"]) == (0, None)
    hit = (0, 0, 50, 50, 0.5, 0)
    assert score([rows(hit)]).ap == pytest.approx(1)
    assert score([rows((100, 100, 150, 150, 0.9, 0), hit)]).ap == pytest.approx(1)
    assert score([rows((110, 110, 120, 120, 0.9, 0), hit)]).ap == pytest.approx(0.5)


def test_f1_and_confusion():
    split = split_of([((0, 0, 50, 50), 0, ORDINARY), ((100, 0, 50, 50), 1, ORDINARY), ((200, 0, 50, 50), 1, ORDINARY)])
    found = [rows((0, 0, 50, 50, 0.9, 0), (100, 0, 150, 50, 0.7, 0), (0, 200, 50, 250, 0.4, 1))]
    np.testing.assert_allclose(
        curves.rates(match(found, split, 3, 100)).f1[[100, 160, 190]],
        [[2 / 3, 0, np.nan], [1, 0, np.nan], [0, 0, np.nan]],
    )
    assert curves.confusion(match(found, split, 3, 100), [0, 1], 0.3).tolist() == [[1, 1, 0], [0, 0, 1], [0, 1, 0]]


def test_the_advised_threshold_is_in_the_middle_of_a_plateau():
    split = split_of([((10, 10, 50, 50), 0, ORDINARY)])
    found = [rows([10, 10, 60, 60, 0.9, 0], [200, 200, 250, 250, 0.1, 0])]
    assert curves.best_threshold(curves.rates(match(found, split, 1, 100)).f1[:, 0]) == pytest.approx(0.5, abs=0.01)


def grid(count, classes=1):
    return [((20.0 * (n % 50), 20.0 * (n // 50), 10, 10), n % classes, ORDINARY) for n in range(count)]


def perfect(split):
    return [
        rows(*np.column_stack([corners_of(split.boxes), np.linspace(1, 0.5, len(split.boxes)), split.boxes["cls"]]))
    ]


@pytest.mark.parametrize("evaluator", EVALUATORS)
def test_perfect_detections_of_a_crowd_score_one(evaluator):
    split = split_of(grid(200))
    figures = Scorer(split, 1, evaluator)(perfect(split)).figures
    assert (figures["ap"], figures["ap_small"], figures["ar100"]) == pytest.approx((1, 1, 1))


def test_caps_follow_the_data_and_are_cocos_for_cocos():
    caps = [Caps.of(split_of(grid(*sizes))) for sizes in ((100,), (200,), (500, 10))]
    assert caps == [Caps(300, 100), Caps(600, 600), Caps(1500, 100)]


def test_scoring_classes_in_groups_changes_nothing(monkeypatch):
    split = split_of(grid(70, 7))
    found = [perfect(split)[0][::3] + np.float32([1, 0, 0, 0, 0, 0])]
    whole = Scorer(split, 9)(found)
    monkeypatch.setattr("repyolo.utils.metrics.CLASSES_AT_ONCE", 2)
    assert 0 < whole.ap < 1
    assert Scorer(split, 9)(found).figures == whole.figures


def test_detections_in_an_ignored_region_count_for_nothing():
    split = split_of([((0, 0, 50, 50), 0, ORDINARY), ((60, 0, 50, 50), 1, ORDINARY)])
    found = [
        rows((210, 210, 230, 230, 0.9, 0), (210, 210, 230, 230, 0.9, 1), *perfect(split)[0] * [1, 1, 1, 1, 0.5, 1])
    ]
    assert Scorer(split, 2)(found).ap == pytest.approx(0.5)
    regions = np.array([((200, 200, 99, 99), 0)], IGNORED_REGION)
    assert Scorer(replace(split, regions=regions), 2)(found).ap == pytest.approx(1)


def test_no_threshold_is_advised_when_nothing_was_found():
    split = split_of([((10, 10, 50, 50), 0, ORDINARY)])
    matches = match([rows([200, 200, 250, 250, 0.1, 0])], split, 1, 100)
    assert curves.best_threshold(curves.rates(matches).f1[:, 0]) is None
