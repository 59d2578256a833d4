"""Fast versions of the functions in which torchmetrics spends its time, beneath its classes and its functional API.

Each takes torchmetrics' function first, and then that function's arguments. It has no side effects until it can no
longer fail, because input on which it raises goes to torchmetrics, which handles or rejects it.
"""

from ...._compat import torchmetrics_functions as compat
from ...._patch import Patches
from . import classification, detection, image, kendall, operations, ranking, retrieval, segmentation, text, wrappers
from .swap import swap_in

FAST_FUNCTIONS = (
    operations.with_fast_operations,
    operations.check_labels,
    classification.probabilities,
    classification.binary_counts,
    classification.multiclass_counts,
    ranking.curve_counts,
    ranking.auroc,
    ranking.auroc_of_one_class,
    ranking.average_precision,
    ranking.average_precision_of_one_class,
    segmentation.dice_counts,
    segmentation.iou_counts,
    segmentation.surface_distance,
    image.ssim,
    text.edit_distance,
    text.edit_distances,
    text.common_subsequence,
    text.rouge_overlap,
    text.rouge_tokens,
    text.bleu_counts,
    text.bleu_ngrams,
    text.split_punctuation,
    text.chrf_counts,
    kendall.concordant_pairs,
    kendall.discordant_pairs,
    retrieval.score_queries,
    detection.mean_average_precision,
    wrappers.split_outputs,
    wrappers.resample,
)


def speed_up_functions(patches: Patches) -> None:
    """Until `patches` closes, torchmetrics' functions run their fast versions."""
    compat.CHANGED.clear()
    swap_in(FAST_FUNCTIONS, patches)
