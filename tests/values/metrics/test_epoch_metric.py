"""`EpochMetric` with lists of objects, and without a function."""

import dataclasses
import pickle

import numpy as np
import pytest
import torch
from support import distributed, make_trainer, module, values

from lightning_compile_metrics import EpochMetric


@dataclasses.dataclass(frozen=True)
class Answer:
    text: str


@pytest.mark.parametrize("on_cpu", [False, True])
def test_objects_come_back_as_they_were_given(on_cpu):
    metric, record = EpochMetric(compute_on_cpu=on_cpu), {"labels": torch.ones(1, requires_grad=True) * 2}
    metric.update(torch.tensor([1.0]).half(), [record], (Answer("a"),), np.array(["x"]))
    record["labels"].zero_()
    numbers, (kept,), answers, names = pickle.loads(pickle.dumps(metric.to(torch.device("cpu")))).compute()
    torch.testing.assert_close([numbers, kept["labels"]], [torch.tensor([1.0]), torch.tensor([2.0])])
    assert (answers, names, kept["labels"].requires_grad) == ([Answer("a")], ["x"], False)


def test_a_function_gets_lists_and_each_epoch_its_own():
    def step(self, batch, batch_idx):
        self.longest.update(["x" * int(size + self.current_epoch) for size in batch])
        self.log("longest", self.longest, on_step=True, on_epoch=True)

    trainer = make_trainer(max_epochs=2)
    model = module(training_step=step, longest=EpochMetric(lambda texts: max(map(len, texts))))
    trainer.fit(model, values(1, 5, 3, batch_size=2))
    assert (trainer.logger["longest_step"], trainer.logger["longest_epoch"]) == ([5, 3, 6, 4], [5, 6])


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")  # in the sync of torchmetrics 1.8
def test_it_syncs_objects_without_the_callback():
    def work(rank, ddp):
        metric = EpochMetric()
        metric.update(torch.full((rank + 1,), rank), [{"boxes": torch.ones(rank)}] * (rank + 1))
        ranks, records = metric.compute()
        return ranks.tolist(), [len(record["boxes"]) for record in records]

    assert distributed(2, work) == [([0, 1, 1], [0, 1, 1])] * 2


@pytest.mark.filterwarnings("ignore:.*was called before the ``update``")
def test_no_samples_and_bad_columns():
    assert EpochMetric().compute() == ()
    with pytest.raises(ValueError, match=r"lengths \[2, 1\]"):
        EpochMetric().update(torch.ones(2), ["one"])
    with pytest.raises(ValueError, match="not a str"):
        EpochMetric().update("text")


class Outputs(EpochMetric):
    pass


@pytest.mark.parametrize(("entry", "kind"), [("predict", EpochMetric), ("test", Outputs)])
def test_outputs_of_predict_and_of_a_subclass_are_in_the_datasets_order(entry, kind):
    def step(self, batch, batch_idx):
        self.outputs.update(batch, [f"n{number:.0f}" for number in batch])

    def at_end(self):
        numbers, names = self.outputs.compute()
        self.found = numbers.tolist(), names
        self.outputs.reset()

    def work(rank, ddp):
        model = module(**{f"{entry}_step": step, f"on_{entry}_epoch_end": at_end}, outputs=kind())
        getattr(make_trainer(**ddp), entry)(model, values(*range(7), batch_size=2))
        for numbers in torch.arange(4).split(2):  # the call's last positions do not apply to these
            model.outputs.update(numbers)
        return model.found, model.outputs.compute()[0].tolist()

    assert distributed(2, work) == [((list(range(7)), [f"n{number}" for number in range(7)]), [0, 1, 2, 3] * 2)] * 2


def test_bad_columns_in_predict_raise_at_once():
    model = module(predict_step=lambda self, batch: self.outputs.update(batch, []), outputs=EpochMetric())
    with pytest.raises(ValueError, match=r"lengths \[1, 0\]"):
        make_trainer().predict(model, values(1))
