"""What the batches of several ranks have logged, put together."""

import pandas as pd
import pytest
from inbox import Inbox, sent
from support import distributed, make_trainer, module, values


def test_tables_come_in_dataset_order_and_of_anything_else_the_last_counts():
    def step(self, batch, batch_idx):
        ids = batch.long().tolist()
        self.grown += [{"id": str(own)} for own in ids]
        self.log("each", pd.DataFrame({"id": ids}))
        self.log_dict({"batch": [f"from {ids[0]}"], "grown": self.grown, "last": str(ids[-1]), f"only {ids[0]}": "a"})

    def work(rank, ddp):
        trainer = make_trainer(logger=Inbox(), **ddp)
        trainer.predict(module(predict_step=step, grown=[]), values(*range(7), batch_size=2), return_predictions=False)
        return {i.key: [row[0] for row in i.table.rows] if i.table else i.artifact.text for i in trainer.logger.items}

    tables = {"each": list(range(7)), "grown": list("0123456"), "batch": ["from 0", "from 1", "from 4", "from 5"]}
    assert distributed(2, work) == [{**tables, "last": "6", **{f"only {own}": "a" for own in (0, 1, 4, 5)}}, {}]


@pytest.mark.parametrize("hook", ["setup", "on_fit_start", "on_train_start", "on_validation_end", "on_train_end"])
def test_a_table_from_a_hook_outside_the_batches_is_sent_whole(hook):
    hooks = {hook: lambda self, **given: self.log("table", ["a", "b"]), "validation_step": lambda *args: None}
    (item,) = sent(module(**hooks), values(0), values(0), plugin={"max_rows": 1})
    assert item.table.rows == [["a"], ["b"]]
