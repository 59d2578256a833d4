"""The errors and warnings at an epoch's end about the input of metrics."""

from collections.abc import Iterable, Mapping

from ..._messages import Messages
from ..log.stage_log import StageLog
from ..metrics.checks import Findings, rejected
from ..tracking.registry import Registry
from ..tracking.tracked import TrackedMetric


class InputFindings:
    """What all ranks have found wrong with their metrics' input."""

    def __init__(self, registry: Registry, messages: Messages) -> None:
        self._registry, self._messages = registry, messages
        self._by_path: dict[str, list[tuple[str, Findings]]] = {}

    def collect(self, stage: str) -> dict[str, tuple[str, Findings]]:
        """This rank's new findings, with each metric's label, by path."""
        found = {}
        for tracker in self._registry.trackers:
            if any(findings := tracker.findings(stage)):
                found[self._registry.path_of(tracker.adapter.root)] = (tracker.label, findings)
        return dict(sorted(found.items()))

    def add(self, found: Mapping[str, tuple[str, Findings]]) -> None:
        for path, labelled in found.items():
            self._by_path.setdefault(path, []).append(labelled)

    def raise_if_rejected(self, key: str, trackers: Iterable[TrackedMetric]) -> None:
        for tracker in trackers:
            for _, findings in self._by_path.get(self._registry.path_of(tracker.adapter.root), ()):
                if findings.rejection:
                    raise rejected(key, findings.rejection)
            tracker.raise_if_rejected(may_wait=True)

    def report(self, log: StageLog) -> None:
        for path, found in self._by_path.items():
            metric = self._registry.at(path)
            tracker = None if metric is None else self._registry.trackers_of(metric)[0]
            label = tracker.label if tracker else found[-1][0]
            by_rank = [findings for _, findings in found]
            for findings in by_rank:
                if findings.rejection:
                    raise rejected(label, findings.rejection)
                for text in findings.warnings:
                    self._messages.warn(f"Metric {log.described(label, tracker)}: {text}", topic=(path, text[:16]))
            if any(each.took_logits for each in by_rank) and any(each.took_probabilities for each in by_rank):
                self._messages.warn(
                    f"Metric {log.described(label, tracker)} interpreted some batches as logits and others, which lay "
                    "within [0, 1], as probabilities, so its value may be wrong. Give it probabilities: apply sigmoid "
                    "or softmax first.",
                    topic=("guess", path),
                )
