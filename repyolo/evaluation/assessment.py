"""All that is worked out from one model's detections on one split."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from repyolo.utils import curves
from repyolo.utils.datasets import Split
from repyolo.utils.error_kinds import KINDS, SIZES, Errors
from repyolo.utils.matching import Matches, match
from repyolo.utils.metrics import Scorer, Scores
from repyolo.utils.nms import Rows, Suppression


@dataclass
class Assessment:
    found: list[Rows]  # for each image of the scorer's split
    scorer: Scorer
    names: list[str]
    given_confidence: float | None = None
    iou_thresholds: int = 10  # to match at; precision and recall need only the first

    @property
    def split(self) -> Split:
        return self.scorer.split

    @cached_property
    def scores(self) -> Scores:
        return self.scorer(self.found)

    @cached_property
    def matches(self) -> Matches:
        return match(self.found, self.split, self.scorer.class_count, self.scorer.caps.scored, self.iou_thresholds)

    @cached_property
    def f1_curves(self) -> curves.Numbers:
        return curves.rates(self.matches).f1

    @cached_property
    def best_confidence(self) -> float | None:
        return curves.best_threshold(curves.class_mean(self.f1_curves))

    @property
    def confidence(self) -> float:
        """That at which precision and recall are given, and pictures drawn."""
        if self.given_confidence is not None:
            return self.given_confidence
        return self.best_confidence or Suppression.conf_thres

    @cached_property
    def class_rates(self) -> dict[str, curves.Numbers]:
        at_confidence = curves.rates(self.matches, np.array([self.confidence]))
        return {name: values[0] for name, values in at_confidence._asdict().items()}

    @property
    def mean_rates(self) -> dict[str, float]:
        return {name: float(curves.class_mean(values)) for name, values in self.class_rates.items()}

    def by_class(self) -> list[dict[str, Any]]:
        columns = {"boxes": self.matches.object_counts, **self.class_rates}
        columns |= {"ap50": self.scores.class_ap50, "ap": self.scores.class_ap}
        present = np.flatnonzero(self.matches.object_counts).tolist()
        return [
            {"name": self.names[cls]} | {key: values[cls].item() for key, values in columns.items()} for cls in present
        ]

    def error_costs(self) -> dict[str, Any]:
        """For each kind of error, the AP50 that it costs: in all, by the size of the objects, and by class."""
        errors, present = Errors(self.matches), np.flatnonzero(self.matches.object_counts).tolist()
        costs, counts = dict[str, dict[str, Any]](), errors.counts(self.confidence)
        for kind, name in enumerate(KINDS):
            by_class = errors.costs(kind)
            by_size = {size: float(curves.class_mean(errors.costs(kind, n))) for n, size in enumerate(SIZES)}
            costs[name] = {"count": counts[name], "ap50": float(curves.class_mean(by_class)), **by_size}
            costs[name]["classes"] = {self.names[cls]: float(by_class[cls]) for cls in present}
        return costs
