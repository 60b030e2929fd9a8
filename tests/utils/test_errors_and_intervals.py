import numpy as np
import pytest

from repyolo.utils import curves, intervals
from repyolo.utils.datasets.records import CROWD, DIFFICULT, ORDINARY
from repyolo.utils.error_kinds import KINDS, Errors
from repyolo.utils.matching import match
from repyolo.utils.metrics import Scorer
from tests.helpers import rows, split_of


def square(x, cls, kind=ORDINARY, side=40):
    return (x, 0, side, side), cls, kind


def seen(x, confidence, cls, side=40):
    return x, 0, x + side, side, confidence, cls


def test_precision_and_recall_are_as_counted_by_hand():
    split = split_of(
        [square(0, 0), square(50, 0), square(100, 1), square(200, 0, CROWD, 150)],
        [square(0, 0), square(50, 1, DIFFICULT)],
    )
    found = [
        rows(seen(0, 0.9, 0), seen(2, 0.8, 0), seen(50, 0.3, 0), seen(100, 0.7, 1), seen(210, 0.9, 0)),
        rows(seen(0, 0.6, 1), seen(50, 0.9, 1), seen(100, 0.5, 0)),
    ]
    # At 0.5, class 0 has one right, a duplicate and a stray, for three objects. Class 1 has one right and one wrong.
    # The detections in the crowd and on the difficult object count for nothing. Class 2 has no objects.
    rates = curves.rates(match(found, split, 3, 100), np.array([0.25, 0.5]))
    np.testing.assert_allclose(rates.p, [[2 / 4, 1 / 2, np.nan], [1 / 3, 1 / 2, np.nan]])
    np.testing.assert_allclose(rates.r, [[2 / 3, 1, np.nan], [1 / 3, 1, np.nan]])
    np.testing.assert_allclose(curves.class_mean(rates.f1), [(4 / 7 + 2 / 3) / 2, (1 / 3 + 2 / 3) / 2])


@pytest.mark.parametrize(
    ("kind", "more", "cost"),
    [
        ("wrong_class", [seen(100, 0.95, 1)], 1 - (51 / 101 + 1 / 2) / 2),
        ("loose_box", [seen(120, 0.95, 0)], (1 - 51 / 101 / 2) / 2),
        ("class_and_box", [seen(100, 0.5, 0), seen(120, 0.95, 1)], 1 / 4),
        ("duplicate", [seen(100, 0.5, 0), seen(2, 0.8, 0)], 50 / 101 / 3 / 2),
        ("background", [seen(100, 0.5, 0), seen(300, 0.95, 1)], 1 / 4),
        ("missed", [], 50 / 101 / 2),
    ],
)
def test_each_kind_of_error_costs_what_putting_it_right_gains(kind, more, cost):
    split = split_of([square(0, 0), square(100, 0), square(200, 1)])
    errors = Errors(match([rows(seen(0, 0.9, 0), seen(200, 0.9, 1), *more)], split, 2, 100))
    assert errors.counts(0) == dict.fromkeys(KINDS, 0) | {kind: 1}
    costs = {name: curves.class_mean(errors.costs(number)) for number, name in enumerate(KINDS)}
    assert costs == pytest.approx(dict.fromkeys(KINDS, 0) | {kind: cost})
    by_size = [curves.class_mean(errors.costs(list(KINDS).index(kind), size)) for size in range(3)]
    assert by_size == pytest.approx([0, cost, 0])


def simulated(random, images, kinds=(ORDINARY,)):
    """A split, and two models' detections. Images differ in how hard they are, and the models share their luck."""
    objects, found = [], ([], [])
    for _ in range(images):
        count, hardness = random.integers(1, 6), random.uniform(0.5, 1.5)
        objects.append([square(60 * place, random.integers(2), random.choice(kinds)) for place in range(count)])
        shared = random.normal(size=(count, 2))
        for own, looseness in zip(found, (5, 4), strict=True):
            shifts, luck = (hardness * (shared + 0.6 * random.normal(size=(count, 2)))).T
            right = [
                seen(60 * n + looseness * shifts[n], 0.6 + 0.05 * luck[n], objects[-1][n][1]) for n in range(count)
            ]
            own.append(rows(*right, seen(350, random.uniform(0.2, 0.7), random.integers(2))))
    return split_of(*objects), found


def test_what_is_resampled_is_cocos_ap():
    split, (found, _) = simulated(np.random.default_rng(0), 300, [ORDINARY] * 5 + [CROWD, DIFFICULT])
    as_it_is = intervals.Resampling(len(split), len(split.boxes)).aps(match(found, split, 2, 100))[:, 0]
    figures = Scorer(split, 2)(found).figures
    expected = [figures["ap"], figures["ap50"], figures["ap75"]]
    assert [as_it_is.mean(), as_it_is[0], as_it_is[5]] == pytest.approx(expected, abs=0.001)


@pytest.mark.parametrize("most_blocks", [256, 25])
def test_intervals_of_ap_hold_the_truth_about_95_times_in_100(most_blocks, monkeypatch):
    monkeypatch.setattr(intervals, "MOST_BLOCKS", most_blocks)
    monkeypatch.setattr(intervals, "RESAMPLES", 300)
    random = np.random.default_rng(1)
    world, detections = simulated(random, 8000)
    first, second = (Scorer(world, 2)(found).ap for found in detections)
    truth, held, trials = second - first, 0, 150
    for _ in range(trials):
        split, detections = simulated(random, 50)
        resampling = intervals.Resampling(len(split), len(split.boxes))
        first, second = (resampling.aps(match(found, split, 2, 100)).mean(0) for found in detections)
        low, high = resampling.interval(first, second, second[0] - first[0])
        held += low <= truth <= high
    print("coverage", held / trials)
    assert 0.9 <= held / trials <= 0.99


def test_intervals_of_speed_hold_the_truth_under_a_drifting_load():
    random, held, trials = np.random.default_rng(0), 0, 300
    for _ in range(trials):
        load = np.exp(np.cumsum(random.normal(0, 0.01, 60)))
        first, second = np.array([[12], [10]]) * load * random.lognormal(0, 0.05, (2, 60))
        low, high = intervals.speed_interval(first, second)
        held += low <= 0.2 <= high
    print("coverage", held / trials)
    assert 0.9 <= held / trials <= 0.99
