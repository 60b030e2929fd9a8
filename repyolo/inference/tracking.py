"""Giving each object in a video an id, with the `trackers` library's ByteTrack."""

from collections import Counter, defaultdict
from types import ModuleType

import numpy as np
from numpy.typing import NDArray

from repyolo.utils.nms import Rows, all_ious
from repyolo.utils.system.errors import need

UNCONFIRMED = -1
FRAMES_TO_CONFIRM = 3
SAME_OBJECT = 0.7  # as an IoU: one object that was found as two classes must not start two tracks


def need_libraries() -> list[ModuleType]:
    return [need(name, "track", 'pip install --no-deps "trackers>=2.6"') for name in ("supervision", "trackers")]


class Tracker:
    """For one video. An object keeps its id when the model wavers about its class."""

    def __init__(self, frame_rate: float, conf_thres: float) -> None:
        self._supervision, trackers = need_libraries()
        # Every detection has passed the user's threshold, so each may start a track.
        self._tracker = trackers.ByteTrackTracker(
            frame_rate=frame_rate,
            track_activation_threshold=conf_thres,
            high_conf_det_threshold=conf_thres,
            minimum_consecutive_frames=FRAMES_TO_CONFIRM,
        )
        self._ids: dict[int, int] = {}  # ours count from 1 in each video
        self._votes: dict[int, Counter[int]] = defaultdict(Counter)

    def __call__(self, rows: Rows) -> NDArray[np.int64]:
        """The id of each detection of the next frame. They come most confident first."""
        distinct = np.flatnonzero(~np.tril(all_ious(rows, rows) > SAME_OBJECT, -1).any(1))
        given = self._supervision.Detections(rows[distinct, :4], confidence=rows[distinct, 4], data={"row": distinct})
        tracked, ids = self._tracker.update(given), np.full(len(rows), UNCONFIRMED)
        for row, own in zip(tracked.data.get("row", ()), tracked.tracker_id.tolist(), strict=True):
            if own >= 0:
                ids[row] = self._ids.setdefault(own, len(self._ids) + 1)
                self._votes[own][int(rows[row, 5])] += 1
        return ids

    def counts(self) -> Counter[int]:
        """Distinct objects so far, each under the class that it had in most frames."""
        return Counter(votes.most_common(1)[0][0] for votes in self._votes.values())
