"""torchmetrics' private functions that have fast versions, and whether their source is as it was tested."""

import importlib
import inspect
import re
import zlib
from contextlib import suppress
from functools import cache
from operator import attrgetter
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, TypeGuard

import torch

from .torchmetrics import is_tested_version

try:
    from torch._C._dynamo.eval_frame import get_eval_frame_callback
except ImportError:
    get_eval_frame_callback = torch.compiler.is_compiling

REPLACED = {
    "with_fast_operations": """
        functional.classification.stat_scores:_binary_stat_scores_tensor_validation
        functional.classification.stat_scores:_multilabel_stat_scores_tensor_validation
        functional.classification.stat_scores:_multiclass_stat_scores_format
        functional.classification.confusion_matrix:_binary_confusion_matrix_tensor_validation
        functional.classification.confusion_matrix:_multilabel_confusion_matrix_tensor_validation
        functional.classification.confusion_matrix:_multiclass_confusion_matrix_format
        functional.classification.precision_recall_curve:_binary_precision_recall_curve_tensor_validation
        functional.segmentation.utils:_format_logits
        functional.image.uqi:_uqi_compute
        functional.image.vif:_vif_per_channel
        functional.image.scc:_scc_per_channel_compute
    """,
    "check_labels": """
        functional.classification.stat_scores:_multiclass_stat_scores_tensor_validation
        functional.classification.confusion_matrix:_multiclass_confusion_matrix_tensor_validation
    """,
    "probabilities": "utilities.compute:normalize_logits_if_needed",
    "binary_counts": """
        functional.classification.stat_scores:_binary_stat_scores_update
        functional.classification.stat_scores:_multilabel_stat_scores_update
    """,
    "multiclass_counts": "functional.classification.stat_scores:_multiclass_stat_scores_update",
    "curve_counts": "functional.classification.precision_recall_curve:_binary_clf_curve",
    "auroc": """
        functional.classification.auroc:_multiclass_auroc_compute
        functional.classification.auroc:_multilabel_auroc_compute
    """,
    "auroc_of_one_class": "functional.classification.auroc:_binary_auroc_compute",
    "average_precision": """
        functional.classification.average_precision:_multiclass_average_precision_compute
        functional.classification.average_precision:_multilabel_average_precision_compute
    """,
    "average_precision_of_one_class": "functional.classification.average_precision:_binary_average_precision_compute",
    "dice_counts": """
        functional.segmentation.dice:_dice_score_update
        functional.segmentation.generalized_dice:_generalized_dice_update
    """,
    "iou_counts": "functional.segmentation.mean_iou:_mean_iou_update",
    "surface_distance": "functional.segmentation.utils:surface_distance",
    "ssim": "functional.image.ssim:_ssim_update",
    "edit_distance": "functional.text.helper:_edit_distance",
    "edit_distances": "functional.text.edit:_edit_distance_update",
    "common_subsequence": "functional.text.rouge:_lcs",
    "rouge_overlap": "functional.text.rouge:_rouge_n_score",
    "rouge_tokens": "functional.text.rouge:_normalize_and_tokenize_text",
    "bleu_counts": "functional.text.bleu:_bleu_score_update",
    "bleu_ngrams": "functional.text.bleu:_count_ngram",
    "split_punctuation": "functional.text.sacre_bleu:_SacreBLEUTokenizer._tokenize_regex.__func__",
    "chrf_counts": "functional.text.chrf:_chrf_score_update",
    "concordant_pairs": "functional.regression.kendall:_count_concordant_pairs",
    "discordant_pairs": "functional.regression.kendall:_count_discordant_pairs",
    "score_queries": "retrieval.base:RetrievalMetric.compute",
    "mean_average_precision": "detection.helpers:_calculate_map_with_coco",
    "split_outputs": "wrappers.multioutput:MultioutputWrapper._get_args_kwargs_by_output",
    "resample": "wrappers.bootstrapping:_bootstrap_sampler",
    "update_in_float64": """
        regression.r2:R2Score.update
        regression.rse:RelativeSquaredError.update
        regression.nrmse:NormalizedRootMeanSquaredError.update
        regression.explained_variance:ExplainedVariance.update
    """,
    "compute_from_float64": """
        regression.r2:R2Score.compute
        regression.rse:RelativeSquaredError.compute
        regression.nrmse:NormalizedRootMeanSquaredError.compute
        regression.explained_variance:ExplainedVariance.compute
    """,
}
"""For each of our functions, the places within torchmetrics of those that it stands in for."""
CHRF_INPUTS = "functional.text.helper:_validate_inputs"
CHRF_CHARACTERS = "functional.text.chrf:_get_characters"
CHRF_WORDS = "functional.text.chrf:_get_words_and_punctuation"
ROUGE_SCORES = "functional.text.rouge:_compute_metrics"
AGGREGATE_QUERIES = "retrieval.base:_retrieval_aggregate"
SCORE_QUERY = "_metric"
EDIT_BEAM = 24
"""`EditDistance` searches a beam around the diagonal, which holds every alignment of fewer edits than this."""

DIGESTS = Path(__file__).with_name("tested_functions.txt")
ORIGINAL_CODE: dict[FunctionType, CodeType] = {}
"""Of the functions that are or have been swapped."""
CHANGED: set[str] = set()
"""The functions that have been left alone, because this torchmetrics has different code for them."""


def find(place: str) -> Any:
    """What torchmetrics has at "module:attribute", or None."""
    module, _, attribute = place.partition(":")
    with suppress(ImportError, AttributeError):
        return attrgetter(attribute)(importlib.import_module(f"torchmetrics.{module}"))


def is_own_function(function: object) -> TypeGuard[FunctionType]:
    """Whether torchmetrics has defined it. A wrapper can borrow a function's name, but not its globals."""
    return isinstance(function, FunctionType) and function.__globals__["__name__"].startswith("torchmetrics.")


def is_as_tested(function: Any) -> bool:
    """Whether the function, with all that it calls, has the source of a tested torchmetrics version."""
    if is_tested_version() or digest(function) in DIGESTS.read_text():
        return True
    CHANGED.add(function.__qualname__)
    return False


def problem() -> str | None:
    """Which of the optimized implementations have been left out, if any."""
    return f"its `{min(CHANGED)}` has changed" if CHANGED else None


def digest(function: FunctionType) -> str:
    """A checksum of the function's source, and of the source of each torchmetrics function that it leads to."""
    sources, reached = set(), [function]
    for caller in reached:
        source = _source(ORIGINAL_CODE.get(caller, caller.__code__))
        sources.add(source)
        owner = caller.__globals__.get(caller.__qualname__.partition(".")[0])
        for name in re.findall(r"\b_\w+|\w+(?=\()", source):
            callee = caller.__globals__.get(name) or getattr(owner, name, None)
            if is_own_function(callee) and callee not in reached:
                reached.append(callee)
    return f"{zlib.crc32(''.join(sorted(sources)).encode()):08x}"


@cache
def _source(code: CodeType) -> str:
    try:
        return inspect.getsource(code)
    except OSError:
        return ""


def is_traced() -> bool:
    """Whether a tracer records the running code. Dynamo's callback is also set between the graphs of a function."""
    return torch.jit.is_tracing() or bool(get_eval_frame_callback())
