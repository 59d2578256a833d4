"""Problems with a metric's input. They gather on the device, and are read only when a value is published."""

from collections.abc import Sequence
from typing import TypeGuard

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics import classification as stock
from torchmetrics.utilities import dim_zero_cat

from ..._compat import torchmetrics as compat
from ..kernels.batch import SMALL, Batch, Check
from ..kernels.increments import StateDict
from ..kernels.raw_scores import is_ranked

Keywords = dict[str, object]
MIXED_GUESSES = (
    "it interpreted some batches as logits and others, which lay within [0, 1], as probabilities, so its value may be "
    "wrong. Give it probabilities: apply sigmoid or softmax first."
)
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
    """`Grouped` or `EpochMetric` rejects its input."""


class RejectedInput(RuntimeError, ValueError):
    """A metric rejected a batch. It has both bases, because torchmetrics raises either for such input."""


def guesses(metric: Metric) -> bool:
    """Whether the metric interprets a batch as logits only if one of its values lies outside [0, 1]."""
    return isinstance(metric, _GUESSERS) and getattr(metric, "normalization", True) is not None


def as_guessed(metric: Metric, args: Sequence[object], kwargs: Keywords) -> tuple[Sequence[object], Keywords]:
    """The arguments with the scores as the metric would normalise them. A part alone could be guessed differently."""
    scores = scores_among(args, kwargs)
    if not (guesses(metric) and _are_scores(scores)):
        return args, kwargs
    guessed = Batch().probabilities(scores, None, isinstance(metric, _MULTICLASS))
    return ([guessed, *args[1:]], kwargs) if args else (args, kwargs | {"preds": guessed})


def scores_among(args: Sequence[object], kwargs: Keywords) -> object:
    return args[0] if args else kwargs.get("preds")


class InputChecks:
    """Collects the problems with one metric's input, without a host-device sync until they are read."""

    def __init__(self, metric: Metric) -> None:
        self._metric = metric
        self.guesses = guesses(metric)
        self.reads_state = self.guesses or _averages_over_ignored_class(metric)
        self._rejection: str | None = None
        self._warnings: dict[str, None] = {}
        self._checks: list[Check] = []
        self._took_probabilities: set[bool] = set()
        """For each batch so far, whether its scores lay within [0, 1]."""
        self.guessed: list[bool] = []
        """Which of those answers there were when the warnings were last collected."""
        self._largest = 0.0
        self._ranges: list[Tensor] = []
        """The lowest and the highest score, in turn, of the batches on an accelerator that are still unread."""
        self._dtype = torch.float32

    def add(self, checks: list[Check]) -> None:
        self._checks += checks
        if len(self._checks) > _BACKLOG or (checks and checks[0].found.numel() > SMALL):
            self._fold_checks()

    def note(self, warning: str) -> None:
        self._warnings[warning] = None

    def reject(self, text: str) -> None:
        self._rejection = self._rejection or text

    def note_scores(self, work: Batch, scores: object) -> None:
        if _are_scores(scores):
            low, high = work.extremes(scores)
            self._dtype = scores.dtype
            if isinstance(low, float):
                self._note_range(low, high)
            else:
                self._ranges += [low, high]
            if len(self._ranges) > 2 * _BACKLOG:
                self._fold_ranges()

    def note_full_sums(self, nodes: list[Metric]) -> None:
        """Warn of a custom metric's float32 sum that has stopped counting. Built-in metrics count in float64."""
        for node in nodes:
            if compat.is_builtin(node):
                continue
            for name, reduction in compat.reductions(node).items():
                is_narrow = reduction == "sum" and getattr(state := getattr(node, name), "dtype", None) == torch.float32
                if is_narrow and (state.abs() >= 2**24).any():
                    self.note(
                        f"its float32 state {name!r} has passed 2^24, where adding 1 no longer changes a sum. "
                        "Give the state an integer or float64 default in `add_state`."
                    )

    def rejection(self, may_wait: bool) -> str | None:
        """Why a batch was rejected, if one was. Only with `may_wait` are the checks on an accelerator read."""
        if may_wait and self._checks:
            self._fold_checks()
            checks, self._checks = self._checks, []
            for found, text, is_fatal in checks:
                if found:
                    (self.reject if is_fatal else self.note)(text)
        return self._rejection

    def collect(self, state: StateDict | None) -> list[str]:
        """Return the warnings, and start again. `state` is where the scores went."""
        if self._ranges:
            for low, high in torch.stack(self._ranges).view(-1, 2).tolist():
                self._note_range(low, high)
        if self._largest > _MAY_SATURATE.get(self._dtype, 18.0) and state and _has_saturated(self._metric, state):
            self.note(
                f"its scores reach {self._largest:.3g}, and torchmetrics' sigmoid or softmax rounds many of them to "
                "the same probability, so that no threshold separates them. Scale the scores to [0, 1] first."
            )
        if state and _averages_over_ignored_class(self._metric):
            ignored = vars(self._metric)["ignore_index"]
            if "fp" not in state or state["fp"][..., ignored].any():  # a class that is never predicted is left out
                self.note(
                    f"torchmetrics' macro average counts `ignore_index={ignored}` as a class, although its samples are "
                    'left out. To average the other classes only, use `average="none"` and take their mean.'
                )
        self.guessed = sorted(self._took_probabilities)
        if len(self.guessed) > 1:
            self.note(MIXED_GUESSES)
        found, self._warnings = list(self._warnings), {}
        self._ranges, self._took_probabilities, self._largest = [], set(), 0.0
        return found

    def _note_range(self, low: float, high: float) -> None:
        self._took_probabilities.add(low >= 0 and high <= 1)
        self._largest = max(self._largest, -low, high)

    def _fold_checks(self) -> None:
        """One operation for many batches, instead of one for each."""
        grouped: dict[tuple[str, bool, object], list[Tensor]] = {}
        for found, text, is_fatal in self._checks:
            grouped.setdefault((text, is_fatal, found.device), []).append(found.flatten())
        self._checks = [Check(torch.cat(found).any(), text, fatal) for (text, fatal, _), found in grouped.items()]

    def _fold_ranges(self) -> None:
        """Keep the whole range, and that of the batch that looks most like probabilities."""
        ranges = torch.stack(self._ranges).view(-1, 2).nan_to_num(torch.inf)
        tamest = ranges.index_select(0, (ranges - 0.5).abs().amax(1).argmin().view(1))[0]
        self._ranges = [*ranges.aminmax(), *tamest]


def _averages_over_ignored_class(metric: Metric) -> bool:
    if not isinstance(metric, stock.MulticlassStatScores | stock.MulticlassAUROC) or metric.average != "macro":
        return False
    is_global = getattr(metric, "multidim_average", "global") == "global" and getattr(metric, "top_k", 1) == 1
    return is_global and metric.ignore_index is not None and metric.ignore_index in range(metric.num_classes or 0)


def _are_scores(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.is_floating_point() and value.numel() > 0


def _has_saturated(metric: Metric, state: StateDict) -> bool:
    """Whether a noticeable share of the pairs of a positive and a negative sample are tied at 0 or 1."""
    if not isinstance(metric, _CURVES) or is_ranked(metric):
        return False
    if isinstance(thresholds := metric.thresholds, Tensor):
        if thresholds[-1] < 1 or "confmat" not in state:
            return False
        top = state["confmat"].movedim(-3 if isinstance(metric, _CURVES[0]) else -4, 0)[-1].float()
        return bool((top[..., 1].prod(-1) > _NOTICEABLE_TIES * top.sum(-1).prod(-1)).any())
    if not len(state.get("preds", ())):
        return False
    scores = dim_zero_cat(state["preds"])
    target = dim_zero_cat(state["target"]).to(scores.device)
    classes = torch.arange(scores.shape[-1], device=scores.device)
    positive = target == 1 if target.shape == scores.shape else target.unsqueeze(1) == classes
    tied = sum(((scores == end) & positive).sum(0) * ((scores == end) & ~positive).sum(0) for end in (0, 1))
    return bool((tied > _NOTICEABLE_TIES * positive.sum(0) * (~positive).sum(0)).any())
