"""What the batches of several ranks have logged, put together."""

from types import SimpleNamespace

import pandas as pd
import torch
from inbox import Inbox
from support import distributed, make_trainer, module, values

from lightning_compile_metrics._messages import Messages
from lightning_compile_metrics.artifacts.delivery import Delivery
from lightning_compile_metrics.routing.outbox import Outbox
from lightning_compile_metrics.routing.values import Splitter


def test_tables_come_in_dataset_order_and_of_anything_else_the_last_counts():
    def at_end(self):
        options, messages = SimpleNamespace(max_rows=100, artifacts_every_n_epochs=1), Messages()
        outbox = Outbox(self.trainer, options, Delivery(self.trainer, messages), messages, gathers=True)
        grown = []
        for batch in torch.arange(7)[self.global_rank :: 2].split(2):
            ids = batch.tolist()
            grown += [{"id": str(own)} for own in ids]
            given = {"each": pd.DataFrame({"id": ids}), "batch": [f"from {ids[0]}"], "grown": grown}
            for key, value in {**given, "last": str(ids[-1]), f"only {ids[0]}": "a"}.items():
                route = SimpleNamespace(name=key, on_step=False, on_epoch=True, in_batch=True, logger=True)
                route.names = lambda name, on_step: (name, name)
                ((_, deferred),) = Splitter(options, lambda value: None, list).split(key, value)
                outbox.add(route, deferred, False, batch)
        by_rank = [None, None]
        torch.distributed.all_gather_object(by_rank, outbox.take_logged())
        outbox.add_logged_of_ranks(by_rank)
        outbox.send(False, 0)

    def work(rank, ddp):
        trainer = make_trainer(logger=Inbox(), **ddp)
        trainer.fit(module(on_train_end=at_end), values(0, 0))
        return {i.key: [row[0] for row in i.table.rows] if i.table else i.artifact.text for i in trainer.logger.items}

    tables = {"each": list(range(7)), "grown": list("0123456"), "batch": ["from 0", "from 1", "from 4", "from 5"]}
    assert distributed(2, work) == [{**tables, "last": "6", **{f"only {own}": "a" for own in (0, 1, 4, 5)}}, {}]
