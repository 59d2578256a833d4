"""Findings about a metric's input. They gather on the device and are read once, at the epoch's end."""

from typing import Any, NamedTuple

from torch import Tensor
from torchmetrics import Metric
from torchmetrics import classification as stock

from .kernels import Batch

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
        self._guesses = isinstance(metric, _GUESSERS) and getattr(metric, "normalization", True) is not None
        self._batches = 0
        self._logit_batches: Tensor | int = 0
        self._flags: dict[tuple[str, bool], Tensor] = {}
        self.refusal: str | None = None

    def flag(self, found: Tensor, text: str, *, fatal: bool = True) -> None:
        """Note `text` if the boolean `found` turns out true."""
        known = self._flags.get((text, fatal))
        self._flags[text, fatal] = found if known is None else known | found

    def refuse(self, text: str) -> None:
        self.refusal = self.refusal or text

    def note_guess(self, work: Batch, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """These metrics take a batch for logits only if one of its values lies outside [0, 1]."""
        if self._guesses:
            scores = args[0] if args else kwargs.get("preds")
            if isinstance(scores, Tensor) and scores.is_floating_point() and scores.numel():
                self._batches += 1
                self._logit_batches = self._logit_batches + work.looks_like_logits(work.detached(scores))

    def raise_if_refused(self, key: str) -> None:
        if refusal := self._refusal():
            raise refused(key, refusal)

    def collect(self) -> Findings:
        """Read the findings, and start anew."""
        logit_batches = int(self._logit_batches)
        warnings = [text for (text, fatal), found in self._flags.items() if not fatal and found]
        findings = Findings(self._refusal(), warnings, logit_batches > 0, logit_batches < self._batches)
        self._batches, self._logit_batches, self._flags, self.refusal = 0, 0, {}, None
        return findings

    def _refusal(self) -> str | None:
        return self.refusal or next((text for (text, fatal), found in self._flags.items() if fatal and found), None)


class RefusedInput(RuntimeError, ValueError):
    """torchmetrics raises either of the two for such input."""


def refused(key: str, reason: str) -> Exception:
    return RefusedInput(f"Metric {key!r}: {reason}")
