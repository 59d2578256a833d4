"""Findings about a metric's input. They gather on the device and are read once, at the epoch's end."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics import classification as stock

from .kernels.batch import SMALL, Batch, Check

_BACKLOG = 128

_GUESSERS = (
    stock.BinaryStatScores,
    stock.MultilabelStatScores,
    stock.BinaryConfusionMatrix,
    stock.MultilabelConfusionMatrix,
    stock.BinaryPrecisionRecallCurve,
    stock.MulticlassPrecisionRecallCurve,
    stock.MultilabelPrecisionRecallCurve,
    stock.BinaryCalibrationError,
    stock.MulticlassCalibrationError,
    stock.BinaryHingeLoss,
    stock.MulticlassHingeLoss,
)


class Findings(NamedTuple):
    refusal: str | None
    warnings: list[str]
    took_logits: bool
    took_probabilities: bool

    def joined(self, earlier: "Findings | None") -> "Findings":
        return self if earlier is None else Findings._make(a or b for a, b in zip(earlier, self, strict=True))


class InputChecks:
    def __init__(self, metric: Metric) -> None:
        self.guesses = isinstance(metric, _GUESSERS) and getattr(metric, "normalization", True) is not None
        """Whether the metric takes a batch for logits only if one of its values lies outside [0, 1]."""
        self.refusal: str | None = None
        self.settle: Callable[[], None] = lambda: None
        """Has the batches checked that wait to be counted."""
        self._checks: list[Check] = []
        self._guesses: list[Tensor] = []

    def add(self, checks: list[Check]) -> None:
        self._checks += checks
        if len(self._checks) > _BACKLOG or (checks and checks[0].found.numel() > SMALL):
            self._fold()

    def refuse(self, text: str) -> None:
        self.refusal = self.refusal or text

    def note_guess(self, work: Batch, scores: object) -> None:
        if isinstance(scores, Tensor) and scores.is_floating_point() and scores.numel():
            self._guesses.append(work.looks_like_logits(scores))
            if len(self._guesses) > _BACKLOG:
                self._fold()

    def raise_if_refused(self, key: str) -> None:
        if refusal := self.refusal or next(iter(self._texts(is_fatal=True)), None):
            raise refused(key, refusal)

    def collect(self) -> Findings:
        """Read the findings, and start anew."""
        refusal = self.refusal or next(iter(self._texts(is_fatal=True)), None)
        findings = Findings(refusal, self._texts(is_fatal=False), any(self._guesses), not all(self._guesses))
        self._checks, self._guesses, self.refusal = [], [], None
        return findings

    def _texts(self, is_fatal: bool) -> list[str]:
        self.settle()
        self._fold()
        return [check.text for check in self._checks if check.is_fatal == is_fatal and check.found]

    def _fold(self) -> None:
        """One operation for many batches, instead of one for each."""
        grouped: dict[tuple[str, bool, object], list[Tensor]] = {}
        for found, text, is_fatal in self._checks:
            grouped.setdefault((text, is_fatal, found.device), []).append(found if found.ndim == 1 else found.flatten())
        self._checks = [Check(torch.cat(found).any(), text, fatal) for (text, fatal, _), found in grouped.items()]
        if len(self._guesses) > 2:
            guesses = torch.stack(self._guesses)
            self._guesses = [guesses.any(), guesses.all()]


class RefusedInput(RuntimeError, ValueError):
    """torchmetrics raises either of the two for such input."""


def refused(key: str, reason: str) -> Exception:
    return RefusedInput(f"Metric {key!r}: {reason}")
