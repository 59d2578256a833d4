"""Kendall's pairs by SciPy's merge sort. torchmetrics compares each sample with all others, in a Python loop."""

import numpy as np
import torch
from torch import Tensor

from ..batch import is_on_host, require
from .operations import Original

_FEWEST_SAMPLES = 32  # for fewer, the loop is faster than a call of SciPy


def concordant_pairs(original: Original, preds: Tensor, target: Tensor) -> Tensor:
    return discordant_pairs(original, preds, -target.double())


def discordant_pairs(_: Original, preds: Tensor, target: Tensor) -> Tensor:
    """For each column, the pairs of samples that the two put in opposite orders."""
    from scipy.stats import kendalltau

    samples, counts = len(preds), []
    require(is_on_host(preds) and samples >= _FEWEST_SAMPLES * preds.shape[1])
    require(not (preds.isnan().any() or target.isnan().any()))
    for x, y in zip(preds.double().numpy(force=True).T, target.double().numpy(force=True).T, strict=True):
        # In this permutation no tied pair is out of order, so its tau counts the discordant ones alone.
        permutation = y[np.lexsort((y, x))].argsort(kind="stable")
        tau = kendalltau(np.arange(samples), permutation, method="asymptotic").statistic
        counts.append(round((1 - tau) * samples * (samples - 1) / 4))
    return torch.tensor(counts)
