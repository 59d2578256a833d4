"""Artifacts and rows from the hooks in which Lightning takes no scalars, and from `predict`."""

from collections.abc import Callable

from .._compat import lightning
from ..routing.outbox import Outbox
from ..routing.route import Route
from ..routing.values import Deferred
from .context import Context

_ONCE_PER_RUN = ("setup", "teardown", "on_fit_start", "on_fit_end", "on_train_end", "on_exception")


class Extras:
    """An artifact goes out at once. What other ranks have a part in waits until they all meet."""

    def __init__(self, context: Context, make_outbox: Callable[..., Outbox]) -> None:
        self._context, self._trainer, self._make_outbox = context, context.trainer, make_outbox
        self._outboxes: dict[tuple[int, str], Outbox] = {}
        """By step and hook."""

    def outbox_for(self, hook: str) -> Outbox:
        is_prediction = self._context.loop.position.stage == "predict"
        key = (lightning.logger_step(self._trainer), "predict" if is_prediction else hook)
        if key not in self._outboxes or self._trainer.sanity_checking or not self._outboxes[key].is_open:
            self._outboxes[key] = self._make_outbox(once_per_run=hook in _ONCE_PER_RUN, gathers=is_prediction)
        return self._outboxes[key]

    def add_artifact(self, route: Route, artifact: Deferred) -> None:
        loop = self._context.loop
        if loop.position.stage != "predict" or loop.position.batch is None:
            outbox = self._make_outbox(once_per_run=route.hook in _ONCE_PER_RUN)
            outbox.add(route._replace(on_step=False, on_epoch=True), artifact, False)
            outbox.send(False, lightning.logger_step(self._trainer))
            return outbox.tidy_up()
        outbox = self.outbox_for(route.hook)
        outbox.add(route, artifact, False, loop.sample_places())
        if (whole := route.over_all_sets()) and artifact.is_table():
            outbox.add(whole._replace(on_step=False), artifact, False, loop.sample_places())
        outbox.send(True, loop.batch_index())
        outbox.tidy_up()

    def send(self, of_all_ranks: bool) -> None:
        """With `of_all_ranks`, every rank must call this."""
        outboxes, self._outboxes, transport = self._outboxes, {}, self._context.transport
        own = {key: (outbox.take_rows(), outbox.take_logged()) for key, outbox in outboxes.items()}
        own = {key: parts for key, parts in own.items() if any(parts)}
        by_shard = {transport.shard: own}
        if of_all_ranks and any(transport.compare(bool(own))):
            by_shard = dict(reversed(transport.gather((transport.shard, own))))
        for step, hook in sorted({*outboxes, *(key for own in by_shard.values() for key in own)}):
            outbox = outboxes.get((step, hook)) or self._make_outbox(once_per_run=True)
            parts = [by_shard[shard][step, hook] for shard in sorted(by_shard) if (step, hook) in by_shard[shard]]
            outbox.add_rows_of_ranks([rows for rows, _ in parts])
            outbox.add_logged_of_ranks([logged for _, logged in parts])
            outbox.send(False, step)
