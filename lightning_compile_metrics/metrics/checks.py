"""Findings about a metric's input. They gather on the device and are read once, at the epoch's end."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics import classification as stock
from torchmetrics.utilities import dim_zero_cat

from .._compat import torchmetrics as compat
from ..kernels.batch import SMALL, Batch, Check
from ..kernels.increments import Values

_BACKLOG = 128
_MAY_SATURATE = {torch.float16: 4.0, torch.bfloat16: 3.0, torch.float32: 8.0}  # half of a softmax's largest range
_NOTICEABLE_TIES = 1e-3

_MULTICLASS = (stock.MulticlassPrecisionRecallCurve, stock.MulticlassCalibrationError, stock.MulticlassHingeLoss)
_CURVES = (
    stock.BinaryPrecisionRecallCurve,
    stock.MulticlassPrecisionRecallCurve,
    stock.MultilabelPrecisionRecallCurve,
)
_GUESSERS = (
    *(stock.BinaryStatScores, stock.MultilabelStatScores, stock.BinaryConfusionMatrix, stock.MultilabelConfusionMatrix),
    *(stock.BinaryCalibrationError, stock.BinaryHingeLoss, *_CURVES, *_MULTICLASS),
)


class BadBatch(ValueError):
    """One of the plugin's own metrics refuses its input."""


class RefusedInput(RuntimeError, ValueError):
    """torchmetrics raises either of the two for such input."""


class Findings(NamedTuple):
    refusal: str | None
    warnings: tuple[str, ...]
    took_logits: bool
    took_probabilities: bool


def guesses(metric: Metric) -> bool:
    """Whether the metric takes a batch for logits only if one of its values lies outside [0, 1]."""
    return isinstance(metric, _GUESSERS) and getattr(metric, "normalization", True) is not None


def as_guessed(metric: Metric, scores: object) -> object:
    """A batch's scores as the metric would normalise them. A part of them alone could be guessed differently."""
    if not (guesses(metric) and isinstance(scores, Tensor) and scores.is_floating_point() and scores.numel()):
        return scores
    return Batch().probabilities(scores, None, isinstance(metric, _MULTICLASS))


class InputChecks:
    def __init__(self, metric: Metric) -> None:
        self._metric = metric
        self.guesses = guesses(metric)
        self._refusal: str | None = None
        self._warnings: dict[str, None] = {}
        self._checks: list[Check] = []
        self._ranges: list[Sequence[Any]] = []
        self._dtype = torch.float32

    def add(self, checks: list[Check]) -> None:
        self._checks += checks
        if len(self._checks) > _BACKLOG or (checks and checks[0].found.numel() > SMALL):
            self._fold()

    def note(self, warning: str) -> None:
        self._warnings[warning] = None

    def refuse(self, text: str) -> None:
        self._refusal = self._refusal or text

    def note_scores(self, work: Batch, scores: object) -> None:
        if isinstance(scores, Tensor) and scores.is_floating_point() and scores.numel():
            self._ranges.append(work.extremes(scores))
            self._dtype = scores.dtype
            if len(self._ranges) > _BACKLOG:
                self._fold()

    def note_full_sums(self, nodes: list[Metric]) -> None:
        """Those of a user's own classes, which are not widened."""
        for node in (node for node in nodes if not compat.is_stock(node)):
            for name, reduction in compat.reductions(node).items():
                is_narrow = reduction == "sum" and getattr(state := getattr(node, name), "dtype", None) == torch.float32
                if is_narrow and (state.abs() >= 2**24).any():
                    self.note(
                        f"its float32 state {name!r} has passed 2^24, where a sum no longer counts single units. "
                        "Give it an integer or float64 default."
                    )

    def refusal(self, may_wait: bool) -> str | None:
        return self._refusal or (next(iter(self._texts(is_fatal=True)), None) if may_wait else None)

    def collect(self, state: Values | None) -> Findings:
        """Read the findings, and start anew. `state` is where the scores went."""
        refusal, warnings = self.refusal(may_wait=True), [*self._warnings, *self._texts(is_fatal=False)]
        ranges = [(float(low), float(high)) for low, high in self._ranges]
        are_probabilities = [0 <= low and high <= 1 for low, high in ranges]  # noqa: SIM300
        largest = max((max(-low, high) for low, high in ranges), default=0)
        is_large = largest > _MAY_SATURATE.get(self._dtype, 18.0)
        if is_large and state is not None and _has_saturated(self._metric, state):
            warnings.append(
                f"its scores reach {largest:.3g}, and torchmetrics' sigmoid or softmax rounds many of them to the same "
                "value, which loses their order. Scale the scores to [0, 1] first, or pass them as float64."
            )
        self._checks, self._ranges, self._refusal, self._warnings = [], [], None, {}
        return Findings(refusal, tuple(warnings), not all(are_probabilities), any(are_probabilities))

    def _texts(self, is_fatal: bool) -> list[str]:
        self._fold()
        return [check.text for check in self._checks if check.is_fatal == is_fatal and check.found]

    def _fold(self) -> None:
        """One operation for many batches, instead of one for each."""
        grouped: dict[tuple[str, bool, object], list[Tensor]] = {}
        for found, text, is_fatal in self._checks:
            grouped.setdefault((text, is_fatal, found.device), []).append(found if found.ndim == 1 else found.flatten())
        self._checks = [Check(torch.cat(found).any(), text, fatal) for (text, fatal, _), found in grouped.items()]
        if len(self._ranges) > 2:  # the whole range, and that of the batch that looks most like probabilities
            ends = [end for own in self._ranges for end in own]
            ranges = torch.stack(ends) if isinstance(ends[0], Tensor) else torch.tensor(ends, dtype=torch.float64)
            ranges = ranges.view(-1, 2).nan_to_num(torch.inf)
            tamest = ranges.index_select(0, (ranges - 0.5).abs().amax(1).argmin().view(1))[0]
            folded: list[Sequence[Tensor]] = [ranges.aminmax(), tamest.unbind()]
            self._ranges = folded if isinstance(ends[0], Tensor) else [tuple(map(float, own)) for own in folded]


def refused(key: str, reason: str) -> Exception:
    return RefusedInput(f"Metric {key!r}: {reason}")


def _has_saturated(metric: Metric, state: Values) -> bool:
    """Whether a noticeable share of the pairs of a positive and a negative sample are tied at 0 or 1."""
    if not isinstance(metric, _CURVES):
        return False
    if isinstance(thresholds := metric.thresholds, Tensor):
        if thresholds[-1] < 1 or "confmat" not in state:
            return False
        top = state["confmat"].movedim(-3 if isinstance(metric, _CURVES[0]) else -4, 0)[-1].double()
        return bool((top[..., 1].prod(-1) > _NOTICEABLE_TIES * top.sum(-1).prod(-1)).any())
    if not len(state.get("preds", ())):
        return False
    scores, target = dim_zero_cat(state["preds"]), dim_zero_cat(state["target"])
    classes = torch.arange(scores.shape[-1], device=scores.device)
    positive = target == 1 if target.shape == scores.shape else target.unsqueeze(1) == classes
    tied = sum(((scores == end) & positive).sum(0) * ((scores == end) & ~positive).sum(0) for end in (0, 1))
    return bool((tied > _NOTICEABLE_TIES * positive.sum(0) * (~positive).sum(0)).any())
