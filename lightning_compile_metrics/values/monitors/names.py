"""The names that monitors refer to, and what a name says by itself: its direction, and whether it is mistyped."""

import re

from ..._compat import lightning
from ...monitor import bare, checkpoints, find_monitors, without_stage

_MODE_OF_WORD = re.compile(
    r"(?P<max>acc(uracy)?|f1(score)?|auc|auroc|auprc|precision|recall|m?iou|dice|m?ap\d*|bleu|psnr|ssim|r2|ndcg|mrr)"
    r"|(?P<min>loss|err(or)?|r?mse|mae|mape|perplexity|ppl|nll|wer|cer|fid)"
)
_NEUTRAL_WORD = re.compile(r"(top)?\d*|score|best|mean|avg|total|macro|micro|weighted|balanced|roc|metrics?")


def watched_names(trainer: lightning.Trainer) -> list[str]:
    """What monitors and checkpoint file names refer to."""
    filenames = " ".join(checkpoint.filename or "" for checkpoint in checkpoints(trainer))
    fields = [field for field in re.findall(r"\{(.*?)[:}]", filenames) if field not in ("epoch", "step")]
    return [monitor.name for monitor in find_monitors(trainer)] + fields


def implied_mode(name: str) -> str | None:
    """The mode for a name that leaves no doubt. One unknown word, as in "neg_loss" or "acc_gap", is doubt enough."""
    modes = [_MODE_OF_WORD.fullmatch(word) for word in _words(without_stage(name)) if not _NEUTRAL_WORD.fullmatch(word)]
    is_negated = re.search(r"(^|[\d_/])-", name)
    return modes[-1].lastgroup if modes and modes[-1] and all(modes) and not is_negated else None


def is_misspelling(name: str, known: str) -> bool:
    """Whether one letter inside a word is missing, extra, swapped or wrong. "rmse" and "mae" are none of "mse"."""
    from rapidfuzz.distance import OSA

    words, others = _words(name), _words(known)
    pairs = [pair for pair in zip(words, others, strict=False) if pair[0] != pair[1]]
    if len(words) != len(others) or len(pairs) != 1:
        return False
    word, other = pairs[0]
    if word[0] != other[0] or len(other) < 4 or word[:-1] == other or _digits(word) != _digits(other):
        return False
    is_replaced = len(word) == len(other) and sorted(word) != sorted(other)
    return OSA.distance(word, other) == 1 and (len(word) > 5 or not is_replaced)


def is_variant(name: str, known: str) -> bool:
    """Whether `name` is `known` with different separators or suffixes, a part of it, or with a word spelled out."""
    if known.startswith(f"{name}/"):  # a whole vector or dict
        return True
    words, others = _words(bare(name)), _words(bare(known))
    letters, other_letters = "".join(words), "".join(others)
    if _digits(letters) != _digits(other_letters):
        return False
    is_spelled_out = len(words) == len(others) and all(
        word.startswith(other) and word != f"{other}es" for word, other in zip(words, others, strict=True)
    )
    return is_spelled_out or (len(letters) >= 3 and letters in other_letters)


def _digits(text: str) -> list[str]:
    return re.findall(r"\d+", text)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())
