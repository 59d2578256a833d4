"""Scores all queries at once, from the ranks of their relevant documents. torchmetrics loops over the queries."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import retrieval as stock
from torchmetrics.utilities import dim_zero_cat

from ...._compat import torchmetrics_functions as compat
from ..batch import SMALL, is_on_host, require
from .operations import Original


class Relevant:
    """The relevant documents of all queries, in the order of their queries and ranks. Ranks and places start at 0."""

    def __init__(self, indexes: np.ndarray, scores: np.ndarray, gains: np.ndarray, top_k: int | None) -> None:
        ids, self.sizes = np.unique(indexes, return_counts=True)
        # One integer sorts by query, and then by descending score. Adding 0 turns -0 into 0.
        bits = (scores + 0).view(np.int32)
        keys = (ids.searchsorted(indexes) << 32) + (2**31 - 1) - (bits ^ ((bits >> 31) & (2**31 - 1)))
        chosen = np.flatnonzero(gains)
        chosen = chosen[keys[chosen].argsort()]
        own_keys = keys[chosen]
        keys.sort()
        self.query, self.gain, self.top_k = own_keys >> 32, gains[chosen], top_k or len(keys)
        start = keys.searchsorted(self.query << 32)
        self.rank, self.rank_after_ties = (
            keys.searchsorted(own_keys) - start,
            keys.searchsorted(own_keys, "right") - start,
        )
        self.place = np.arange(len(chosen)) - self.query.searchsorted(self.query)
        """Among the query's relevant documents."""
        self.count = self.sum(None)
        self.in_top = self.rank < self.top_k
        self.found = self.in_top & (scores[chosen] > 0)
        """Several metrics do not count a document whose score is not positive."""

    def sum(self, values: np.ndarray | None) -> np.ndarray:
        """For each query."""
        return np.bincount(self.query, values, len(self.sizes))

    def share(self, values: np.ndarray, totals: np.ndarray) -> np.ndarray:
        return self.sum(values) / np.where(totals, totals, 1)


def score_queries(_: Original, metric: Any) -> Tensor:
    score_query = getattr(metric, compat.SCORE_QUERY)
    score = _SCORES[score_query.__func__]
    require(compat.is_as_tested(score_query.__func__))
    indexes, preds, target = map(dim_zero_cat, (metric.indexes, metric.preds, metric.target))
    require(is_on_host(preds) or len(preds) > SMALL)  # three copies to the host must replace many more syncs
    scores, gains = preds.numpy(force=True), target.numpy(force=True)
    require(scores.dtype == np.float32 and not np.isnan(scores).any() and gains.min() >= 0)
    require(score is _ndcg or np.array_equal(gains, gains == 1))
    top_k = metric.k if isinstance(metric, stock.RetrievalMAP) else metric.top_k
    relevant = Relevant(indexes.numpy(force=True), scores, gains, top_k)
    values = score(relevant, metric)

    # The order of equal scores follows no rule, so torchmetrics takes the queries in which it matters.
    tied = np.unique(relevant.query[relevant.in_top & (relevant.rank_after_ties > relevant.rank + 1)])
    if len(tied) and score is not _ndcg:
        order, ends = indexes.sort().indices, relevant.sizes.cumsum()
        preds, target = preds[order], target[order]
        for query in tied:
            rows = slice(ends[query] - relevant.sizes[query], ends[query])
            values[query] = score_query(preds[rows], target[rows]).item()

    is_empty, action = relevant.count == 0, metric.empty_target_action
    require(not (action == "error" and is_empty.any()) and not is_empty.all())
    values[is_empty] = action == "pos"
    kept = values[~is_empty] if action == "skip" else values
    return compat.find(compat.AGGREGATE_QUERIES)(torch.from_numpy(kept).to(preds), metric.aggregation)


def _ndcg(relevant: Relevant, _: object) -> np.ndarray:
    """Documents with equal scores share their discounts."""
    ranks = np.arange(relevant.sizes.max())
    discounts = (ranks < relevant.top_k) / np.log2(ranks + 2)
    before, first, last = np.append(0, discounts.cumsum()), relevant.rank, relevant.rank_after_ties
    ideal = relevant.gain[np.lexsort((-relevant.gain, relevant.query))] * discounts[relevant.place]
    return relevant.share(relevant.gain * (before[last] - before[first]) / (last - first), relevant.sum(ideal))


def _precision(relevant: Relevant, metric: Any) -> np.ndarray:
    is_adaptive = metric.adaptive_k or metric.top_k is None
    return relevant.sum(relevant.found) / (relevant.sizes.clip(max=relevant.top_k) if is_adaptive else metric.top_k)


_BY_CLASS: dict[type, Callable[[Relevant, Any], np.ndarray]] = {
    stock.RetrievalMAP: lambda docs, _: docs.share(
        docs.found * (docs.place + 1) / (docs.rank + 1), docs.sum(docs.found)
    ),
    stock.RetrievalMRR: lambda docs, _: docs.sum(docs.found * (docs.place == 0) / (docs.rank + 1)),
    stock.RetrievalHitRate: lambda docs, _: docs.sum(docs.in_top).clip(max=1),
    stock.RetrievalRecall: lambda docs, _: docs.share(docs.found, docs.count),
    stock.RetrievalPrecision: _precision,
    stock.RetrievalNormalizedDCG: _ndcg,
}
_SCORES = {getattr(kind, compat.SCORE_QUERY, None): score for kind, score in _BY_CLASS.items()}
"""By the method that scores one query, which a subclass may override."""
