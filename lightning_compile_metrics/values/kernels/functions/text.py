"""Error rates and ROUGE-L by RapidFuzz, and the n-gram scores with Python's numbers instead of one tensor for each."""

import importlib
from collections import Counter
from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import chain, repeat
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...._compat import torchmetrics_functions as compat
from ..batch import require
from .operations import Original

_STEMS = 1 << 16


def edit_distance(_: Original, predicted: list[str], true: list[str]) -> int:
    "".join(predicted + true)  # raises for other tokens, such as tensors, which RapidFuzz would compare by their hashes
    return _rapidfuzz().Levenshtein.distance(predicted, true)


def edit_distances(original: Original, preds: list[str], target: list[str], substitution_cost: int = 1) -> Tensor:
    """The distances of `EditDistance`, which torchmetrics only estimates for very different texts."""
    require(substitution_cost > 0)
    preds, target = ([texts] if isinstance(texts, str) else texts for texts in (preds, target))
    distances = []
    for predicted, true in zip(preds, target, strict=True):
        require(type(predicted) is type(true) is str)
        distance = _rapidfuzz().Levenshtein.distance(predicted, true, weights=(1, 1, substitution_cost))
        distances.append(distance if distance < compat.EDIT_BEAM else original(predicted, true, substitution_cost))
    return torch.tensor(distances, dtype=torch.int32)


def common_subsequence(_: Original, predicted: list[str], true: list[str]) -> int:
    return _rapidfuzz().LCSseq.similarity(predicted, true)


def rouge_overlap(_: Original, predicted: list[str], true: list[str], n: int) -> object:
    found, wanted, matches = _sizes_and_matches(Counter(_ngrams(predicted, n)), Counter(_ngrams(true, n)))
    return compat.find(compat.ROUGE_SCORES)(matches, found or 1, wanted or 1)


def rouge_tokens(original: Original, text: str, stemmer: Any, *args: Any) -> object:
    """Stemming takes most of ROUGE's time, and most words come again."""
    return original(text, stemmer and _remembering(stemmer), *args)


def bleu_counts(
    original: Original,
    preds: list[str],
    target: list[list[str]],
    numerator: Tensor,
    denominator: Tensor,
    preds_len: Tensor,
    target_len: Tensor,
    *settings: Any,
) -> tuple[Tensor, Tensor]:
    """torchmetrics' own loop, which counts in lists. Like that, it then adds to its arguments in place."""
    hits, totals = [0] * len(numerator), [0] * len(denominator)
    predicted, true = original(preds, target, hits, totals, 0, 0, *settings)
    numerator += torch.tensor(hits).to(numerator, non_blocking=True)
    denominator += torch.tensor(totals).to(denominator, non_blocking=True)
    return preds_len.add_(predicted), target_len.add_(true)


def bleu_ngrams(_: Original, words: Sequence[str], order: int) -> Counter[Any]:
    return Counter(chain.from_iterable(_ngrams(words, n) for n in range(1, order + 1)))


def split_punctuation(original: Original, tokenizer: type, line: str) -> str:
    """SacreBLEU's first pattern replaces each space, at the cost of a Python call. It leaves tabs alone."""
    return original(tokenizer, line.replace(" ", "\t"))


def chrf_counts(_: Original, preds: list[str], target: list[list[str]], *settings: Any) -> tuple[object, ...]:
    """Adds the predicted, true and matching n-grams of each sentence's best reference to torchmetrics' totals."""
    *totals, character_order, word_order, order, beta, lowercase, whitespace, sentence_scores = settings
    characters_of, words_of = compat.find(compat.CHRF_CHARACTERS), compat.find(compat.CHRF_WORDS)

    def ngrams_of(sentence: str) -> list[Counter[Any]]:
        sentence = sentence.lower() if lowercase else sentence
        levels = (characters_of(sentence, whitespace), character_order), (words_of(sentence), word_order)
        return [Counter(_ngrams(units, n + 1)) for units, highest in levels for n in range(highest)]

    sums, scores = np.zeros((3, character_order + word_order)), []
    for references, sentence in zip(*compat.find(compat.CHRF_INPUTS)(target, preds), strict=True):
        predicted = ngrams_of(sentence)
        best_score, best = 0.0, np.array([[ngrams.total(), 0, 0] for ngrams in predicted]).T
        for reference in references:
            counts = np.array(list(map(_sizes_and_matches, predicted, ngrams_of(reference)))).T
            precision, recall = counts[2] / counts[:2].clip(min=1)
            score = ((1 + beta**2) * precision * recall / (beta**2 * precision + recall).clip(min=1e-16)).sum() / order
            if score > best_score:
                best_score, best = score, counts
        sums += best
        scores.append(float(best_score))
    for total, amounts in zip(totals, (part for row in sums for part in np.split(row, [character_order])), strict=True):
        for n, amount in enumerate(amounts.tolist(), 1):
            total[n] += amount
    if sentence_scores is not None:
        sentence_scores += torch.tensor(scores).unsqueeze(1)
    return *totals, sentence_scores


def _ngrams(units: Sequence[str], n: int) -> "zip[Any]":
    return zip(*[units[start:] for start in range(n)], strict=False)


def _sizes_and_matches(predicted: Counter[Any], true: Counter[Any]) -> tuple[int, int, int]:
    return predicted.total(), true.total(), sum(map(min, predicted.values(), map(true.get, predicted, repeat(0))))


@cache
def _rapidfuzz() -> Any:
    return importlib.import_module("rapidfuzz.distance")


@lru_cache(maxsize=8)
def _remembering(stemmer: Any) -> object:
    return SimpleNamespace(stem=lru_cache(_STEMS)(stemmer.stem))
