"""The fastest other library for each family in `fields.py`. Each gets all batches, and returns the same values."""

from itertools import chain
from typing import Any

import torch

Batches = list[Any]


def _tensors(batches: Batches) -> list[torch.Tensor]:
    return [torch.cat(column) for column in zip(*batches)]


def _texts(batches: Batches) -> list[list[Any]]:
    return [list(chain(*column)) for column in zip(*batches)]


def torcheval_binary(batches: Batches) -> list[Any]:
    from torcheval.metrics import BinaryF1Score

    metric = BinaryF1Score()
    for logits, labels in batches:
        metric.update(logits.sigmoid().flatten(), labels.flatten().long())
    f1 = metric.compute()
    return [f1 / (2 - f1), f1]


def torcheval_average_precision(batches: Batches) -> list[Any]:
    from torcheval.metrics.functional import multilabel_auprc

    return [multilabel_auprc(*_tensors(batches))]


def torcheval_accuracy(batches: Batches) -> list[Any]:
    from torcheval.metrics import MulticlassAccuracy

    metrics = [MulticlassAccuracy(), MulticlassAccuracy(k=5)]
    for batch in batches:
        for metric in metrics:
            metric.update(*batch)
    return [metric.compute() for metric in metrics]


def ignite_ssim(batches: Batches) -> list[Any]:
    from ignite.metrics import SSIM

    metric = SSIM(data_range=1.0)
    for batch in batches:
        metric.update(batch)
    return [metric.compute()]


def scikit_learn_ndcg(batches: Batches) -> list[Any]:
    from sklearn.metrics import ndcg_score

    scores, relevant, _ = _tensors(batches)
    return [ndcg_score(relevant.view(-1, 50), scores.view(-1, 50), k=10, ignore_ties=True)]


def scipy_kendall(batches: Batches) -> list[Any]:
    from scipy.stats import kendalltau

    return [kendalltau(*_tensors(batches)).statistic]


def jiwer_error_rates(batches: Batches) -> list[Any]:
    import jiwer

    predicted, true = _texts(batches)
    return [jiwer.wer(true, predicted), jiwer.cer(true, predicted)]


def sacrebleu_bleu(batches: Batches) -> list[Any]:
    from sacrebleu import BLEU

    predicted, references = _texts(batches)
    scorers = BLEU(tokenize="none"), BLEU()
    return [scorer.corpus_score(predicted, list(zip(*references))).score / 100 for scorer in scorers]


def sacrebleu_chrf(batches: Batches) -> list[Any]:
    from sacrebleu import CHRF

    predicted, references = _texts(batches)
    return [CHRF(word_order=2, eps_smoothing=True).corpus_score(predicted, list(zip(*references))).score / 100]
