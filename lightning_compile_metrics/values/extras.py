"""Artifacts and rows from `predict`, and from the hooks in which Lightning takes no scalars."""

from collections.abc import Callable

from .._compat import lightning
from ..artifacts.outbox import Outbox
from .loop.events import LoopEvents
from .routing.route import Route
from .routing.values import Deferred
from .sync.exchange import GATHER, Exchange, Payload
from .sync.transport import Transport

_ONCE_PER_RUN = ("setup", "teardown", "on_fit_start", "on_fit_end", "on_train_end", "on_exception")


class ExtraArtifacts:
    """Sends an artifact at once, and keeps what other ranks have a part in until the end of the Trainer call."""

    def __init__(self, trainer: lightning.Trainer, loop: LoopEvents, new_outbox: Callable[..., Outbox]) -> None:
        self._trainer, self._loop, self._new_outbox = trainer, loop, new_outbox
        self._outboxes: dict[tuple[int, str], Outbox] = {}
        """By step and hook."""

    def outbox_for(self, hook: str) -> Outbox:
        is_prediction = self._loop.position.stage == "predict"
        key = (lightning.logger_step(self._trainer), "predict" if is_prediction else hook)
        if key not in self._outboxes or self._trainer.sanity_checking or not self._outboxes[key].is_open:
            self._outboxes[key] = self._new_outbox(once_per_run=hook in _ONCE_PER_RUN, gathers=is_prediction)
        return self._outboxes[key]

    def add_artifact(self, route: Route, artifact: Deferred) -> None:
        loop = self._loop
        if loop.position.stage == "predict" and loop.position.batch is not None:
            outbox = self.outbox_for(route.hook)
            outbox.add(route, artifact, False, loop.sample_places())
            if (whole := route.over_all_sets()) and artifact.is_table():
                outbox.add(whole._replace(on_step=False), artifact, False, loop.sample_places())
            outbox.send(True, loop.batch_index())
        else:
            outbox = self._new_outbox(once_per_run=route.hook in _ONCE_PER_RUN)
            outbox.add(route._replace(on_step=False, on_epoch=True), artifact, False)
            outbox.send(False, lightning.logger_step(self._trainer))
        outbox.tidy_up()

    def send(self, transport: Transport | None = None) -> None:
        """Send what has been kept. With a `transport` it comes from all ranks, and every rank must call this."""
        outboxes, self._outboxes = self._outboxes, {}
        offers = {key: [offer] for key, outbox in outboxes.items() if (offer := outbox.offer())}
        if transport is not None:
            payloads = {key: Payload({"offers": (GATHER, offer)}) for key, (offer,) in offers.items()}
            offers = {key: fields["offers"] for key, fields in Exchange(transport).reduce(payloads).items()}
        for step, hook in sorted({*outboxes, *offers}):
            outbox = outboxes.get((step, hook)) or self._new_outbox(once_per_run=True)
            outbox.take_in(offers.get((step, hook), []))
            outbox.send(False, step)
