"""Whether a difference between two models is real: 95% intervals from a paired bootstrap."""

from collections.abc import Sequence

import numpy as np

from repyolo.utils.matching import FALSE, Indices, Matches
from repyolo.utils.nms import Floats

MOST_BLOCKS = 256  # beyond this many images, they are drawn in fixed random blocks, which is as sound and much faster
RESAMPLES, FEWEST_RESAMPLES = 1000, 300
OBJECTS_AT_FULL_RESAMPLES = 3000
FEWEST_IMAGES = 2

Interval = tuple[float, float]


class Resampling:
    """One set of resamples of a split's images, which every model is then scored on."""

    def __init__(self, images: int, objects: int) -> None:
        random, blocks = np.random.default_rng(0), min(images, MOST_BLOCKS)
        count = max(min(RESAMPLES, RESAMPLES * OBJECTS_AT_FULL_RESAMPLES // max(objects, 1)), FEWEST_RESAMPLES)
        self._block_of = random.permutation(images) % blocks
        drawn = random.multinomial(blocks, np.full(blocks, 1 / blocks), count).T
        self._weights = np.column_stack([np.ones(blocks), drawn]).astype(np.float32)  # the first is the split as it is

    def aps(self, matches: Matches) -> Floats:
        """COCO's AP: IoU thresholds x resamples."""
        weights, split = self._weights, matches.split
        totals, classes_present = np.zeros((len(matches.taken), weights.shape[1])), np.zeros(weights.shape[1])
        starts = np.searchsorted(matches.classes, np.arange(matches.class_count + 1))
        object_classes = split.boxes["cls"][matches.is_ordinary]
        object_blocks = self._block_of[split.image_of_box[matches.is_ordinary]][np.argsort(object_classes)]
        object_starts = np.cumsum([0, *matches.object_counts])
        for cls in np.flatnonzero(matches.object_counts).tolist():
            objects = np.bincount(object_blocks[object_starts[cls] : object_starts[cls + 1]], minlength=len(weights))
            drawn_objects, own = objects @ weights, slice(starts[cls], starts[cls + 1])
            totals += _class_aps(matches.taken[:, own], self._block_of[matches.image[own]], weights, drawn_objects)
            classes_present += drawn_objects > 0
        return np.asarray(totals / classes_present.clip(1))

    def interval(self, first: Floats, second: Floats, change: float) -> Interval:
        """Around the measured `change`, from two models' figures on the resamples.

        It is Student's, since the resamples' own percentiles lie too close together when the images are few.
        """
        blocks = len(self._weights)
        student = 1.96 + 2.4 / (blocks - 1) + 3 / (blocks - 1) ** 2  # the start of its series
        reach = student * float((second - first)[1:].std()) * (blocks / (blocks - 1)) ** 0.5
        return change - reach, change + reach


def _class_aps(taken: Indices, blocks: Indices, weights: Floats, objects: Floats) -> Floats:
    """From one class's detections, in order: the mean, over 101 recalls, of the best precision from there on."""
    # Most are false at every threshold. Between two others, only how many each block has matters.
    is_plain = (taken == FALSE).all(0)
    marked, gap = np.flatnonzero(~is_plain), np.cumsum(~is_plain)[is_plain]
    counts = np.bincount(gap * len(weights) + blocks[is_plain], minlength=(len(marked) + 1) * len(weights))
    plain_before = counts.reshape(-1, len(weights))[:-1].cumsum(0, np.float32) @ weights
    own_weights, aps = weights[blocks[marked]], np.zeros((len(taken), weights.shape[1]))
    all_before = plain_before + own_weights.cumsum(0)
    for level, outcomes in enumerate(taken[:, marked]):
        right, ignored = np.flatnonzero(outcomes >= 0), np.flatnonzero(outcomes < FALSE)
        ignored_so_far = np.concatenate([0 * weights[:1], own_weights[ignored].cumsum(0)])
        ignored_before = ignored_so_far[np.searchsorted(ignored, right)]
        found = own_weights[right].cumsum(0)
        precision = found / (all_before[right] - ignored_before).clip(1)
        recalls_reached = np.floor(100 * found / objects.clip(1)) + 1
        newly_reached = np.diff(recalls_reached, axis=0, prepend=np.float32(0))
        aps[level] = (np.maximum.accumulate(precision[::-1])[::-1] * newly_reached).sum(0) / 101
    return aps


def speed_interval(first_ms: Sequence[float], second_ms: Sequence[float]) -> Interval:
    """Of the second's gain in speed, as a share. The rounds were taken in turns, so they are drawn in pairs.

    A machine's load lasts longer than a round, so runs of neighbouring rounds are drawn together.
    """
    times, run = np.array([first_ms, second_ms]), max(round(len(first_ms) ** (1 / 3)), 1)
    starts = np.random.default_rng(0).integers(len(first_ms), size=(RESAMPLES, -(len(first_ms) // -run), 1))
    first, second = np.median(times[:, (starts + np.arange(run)).reshape(RESAMPLES, -1) % len(first_ms)], axis=2)
    low, high = np.percentile(first / second - 1, [2.5, 97.5]).tolist()
    return low, high
