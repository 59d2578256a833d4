"""While the callback has replaced a method, the user's code still sees the method that it wrote."""

import copy
import inspect
import pickle

import lightning as L
import pytest
import torch
import torchmetrics as tm
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.utilities.model_helpers import is_overridden
from support import Bare, labelled, make_trainer
from torch import nn


class Masked(nn.Linear):
    def forward(self, x: torch.Tensor, mask=None, *, scale=1.0) -> torch.Tensor:
        """Its documentation."""
        return super().forward(x) * scale

    @torch.no_grad()
    def generate(self, prompt):
        return self(prompt)


def appearance(method):
    attributes = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__", "__code__")
    return [
        inspect.signature(method),
        inspect.getfullargspec(method),
        inspect.getsourcefile(method),
        (inspect.ismethod(method), inspect.isfunction(method), getattr(method, "__func__", None)),
        (id(getattr(method, "__self__", None)), repr(method), hash(method)),
        [getattr(method, name) for name in attributes],
    ]


class Model(Bare):
    def __init__(self):
        super().__init__(net=Masked(5, 4), mean=tm.MeanMetric())
        self.seen = []

    def methods(self):
        stopper = self.trainer.early_stopping_callback
        owners = {self.net: "forward generate", self.mean: "update compute reset forward"}
        owners |= {self: "load_state_dict teardown on_train_epoch_end", stopper: "on_train_epoch_end"}
        owners |= {self.trainer.optimizers[0]: "step"}
        return [getattr(owner, name) for owner, names in owners.items() for name in names.split()]

    def training_step(self, batch, batch_idx):
        loss = self.net(batch[0]).square().mean()
        self.mean.update(loss.detach())
        self.log("loss", self.mean, on_step=False, on_epoch=True)
        self.seen.append([(method, appearance(method)) for method in self.methods()])
        self.look()
        return loss

    def look(self):
        assert "forward" in vars(self.net) and type(self.net) is Masked
        assert self.net.generate.__wrapped__ is Masked.generate.__wrapped__
        assert not is_overridden("teardown", self, L.LightningModule)


@pytest.mark.filterwarnings("ignore:Early stopping")
def test_replaced_methods_look_like_the_originals():
    plugin = {"compile_kwargs": {"backend": "eager"}, "compile_optimizer": True}
    trainer = make_trainer(EarlyStopping("loss"), plugin=plugin)
    trainer.fit(model := Model(), labelled(8))
    assert trainer.callbacks[0].compile_report["net"].graphs
    assert model.seen == [[(method, appearance(method)) for method in model.methods()]] * 2


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))], ids=["copy", "pickle"])
def test_a_copy_made_in_a_step_is_plain(clone):
    class Copies(Bare):
        def training_step(self, batch, batch_idx):
            copies.append(clone(self.net))
            return self.net(batch[0]).square().mean()

    copies = []
    make_trainer(plugin={"compile_kwargs": {"backend": "eager"}}).fit(Copies(net=Masked(5, 4)), labelled(4))
    [net] = copies
    assert type(net) is Masked and type(net.forward) is type(Masked(5, 4).forward) and net.forward.__self__ is net
