"""What gets compiled, and that the result is the eager one."""

import copy

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import torchmetrics as tm
from counting import classifier, compiling, needs_torchscript
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging
from support import Bare, Mixed, labelled, make_trainer, module, plugin_warnings
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_compile_metrics.compilation.targets.selection import Selection


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(5, 5)

    def forward(self, x):
        return x + self.linear(x).relu()


class Stack(nn.Module):
    def __init__(self, depth=3, recompute=False):
        super().__init__()
        self.blocks, self.head, self.recompute = (
            nn.ModuleList(Block() for _ in range(depth)),
            nn.Linear(5, 4),
            recompute,
        )

    def encode(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.recompute else block(x)
        return x

    def forward(self, x):
        return self.head(self.encode(x))


def own_forward(self, x):
    return self.head(self.net(x))


def forward_by_epoch(self, x):
    return self.head(self.net(x)) * self.current_epoch


@pytest.mark.parametrize(
    ("members", "choice", "expected"),
    [
        ({"loss": nn.CrossEntropyLoss(), "metric": tm.MeanMetric()}, True, ["net"]),
        ({"teacher": Stack(), "forward": own_forward}, True, ["net", "teacher"]),
        (
            {"heads": nn.ModuleDict({"a": Block(), "b": nn.ModuleList([Block()])})},
            True,
            ["net", "heads.a", "heads.b.0"],
        ),
        ({"head": nn.Linear(4, 4), "forward": own_forward}, True, ["forward", "net", "head"]),
        ({"critic": Stack()}, "!critic", ["net"]),
        ({"net": Stack(2)}, ["!net.blocks.0"], ["net.blocks.1", "net.head"]),
        ({"net": Stack(2)}, ["net.blocks.*", "!net.blocks.1"], ["net.blocks.0"]),
        ({"head": nn.Linear(4, 4), "forward": own_forward}, "!head", ["net"]),
        ({"head": nn.Linear(4, 4), "forward": own_forward}, "!forward", ["net", "head"]),
        ({"other": torch.compile(Block())}, True, ["net"]),
        ({"net": nn.Sequential(torch.compile(Block()), Block())}, True, ["net.1"]),
        ({"net": Stack(2)}, "net.blocks.*", ["net.blocks.0", "net.blocks.1"]),
        ({"net": Stack(1)}, "net.*", ["net.blocks.0", "net.head"]),
        ({"net": Stack()}, ["net.encode", "net.head", "net.he*"], ["net.encode", "net.head"]),
        ({"forward": own_forward}, "forward", ["forward"]),
    ],
)
def test_selection(members, choice, expected):
    assert [target.name for target in Selection(module(**members), choice, regional=False).targets] == expected


@pytest.mark.parametrize(
    ("name", "words"),
    [("net.hed", "net.head"), ("!ne", "net"), ("training_step", "never compiled"), ("metric", "Metrics")],
)
def test_a_wrong_name(name, words):
    with pytest.raises(ValueError, match=f"{name}.*{words}"):
        Selection(module(net=Stack(), metric=tm.MeanMetric()), name, regional=False)


def assert_same_weights_as_eager(make, plugin=None, tolerance=1e-5, callbacks=list, **options):
    torch.manual_seed(0)
    eager = make()
    model = copy.deepcopy(eager)
    make_trainer(*callbacks(), plugin=False, max_epochs=3, **options).fit(eager, labelled(8), labelled(8))
    trainer, backend, callback = compiling(*callbacks(), plugin=plugin, max_epochs=3, **options)
    with plugin_warnings() as said:
        trainer.fit(model, labelled(8), labelled(8))
    torch.testing.assert_close(model.state_dict(), eager.state_dict(), atol=tolerance, rtol=tolerance)
    assert not said and backend.real_runs >= 12
    assert sum(report.graphs for report in callback.compile_report.values()) == backend.graphs
    return backend, callback


def test_repeated_blocks_are_compiled_once_for_all():
    backend, callback = assert_same_weights_as_eager(lambda: classifier(net=Stack(12)), {"regional": True})
    assert list(callback.compile_report) == ["net.blocks.*"]
    assert (backend.graphs, backend.real_runs) == (3, 12 * 12)  # the first block's input needs no gradient


@pytest.mark.parametrize("regional", [False, True])
def test_activation_checkpointing(regional):
    assert_same_weights_as_eager(lambda: classifier(net=Stack(recompute=True)), {"regional": regional})


def test_mixed_precision():
    assert_same_weights_as_eager(classifier, tolerance=1e-2, precision="bf16-mixed")


def test_weight_averaging_uses_its_own_weights():
    class Average(L.Callback):
        def on_train_batch_end(self, trainer, model, *args):
            if not hasattr(self, "copy"):
                self.copy = torch.optim.swa_utils.AveragedModel(model.net)
            self.copy.update_parameters(model.net)

        def on_train_end(self, trainer, model):
            model.net[2].bias.data = self.copy(torch.ones(5)).detach()

    assert_same_weights_as_eager(classifier, callbacks=lambda: [Average(), StochasticWeightAveraging(0.01, 2)])


def test_a_gan_with_manual_optimization():
    def step(self, batch, batch_idx):
        for optimizer, sign in zip(self.optimizers(), (1, -1)):
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(sign * self.critic(self.net(batch[0])).tanh().mean())
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def optimizers(self):
        return [torch.optim.Adam(part.parameters(), fused=False) for part in (self.net, self.critic)]

    def make():
        members = {"critic": nn.Sequential(nn.Linear(4, 1)), "automatic_optimization": False}
        return classifier(training_step=step, configure_optimizers=optimizers, **members)

    _, callback = assert_same_weights_as_eager(make, {"compile_optimizer": True, "max_recompiles": 0})
    assert [callback.compile_report[f"optimizer Adam {index}"].graphs for index in (0, 1)] == [1, 1]


def test_a_metric_and_a_log_call_inside_the_compiled_forward():
    def forward(self, x, y):
        logits = own_forward(self, x)
        self.accuracy(logits, y)
        self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)
        return logits.log_softmax(1)

    def step(self, batch, batch_idx):
        return F.nll_loss(self(*batch), batch[1])

    results = []
    for choice in ("forward", False):
        torch.manual_seed(0)
        model = module(
            forward=forward, training_step=step, head=nn.Linear(4, 4), accuracy=tm.Accuracy("multiclass", num_classes=4)
        )
        trainer, backend, _ = compiling(plugin={"compile": choice}, max_epochs=12)
        with plugin_warnings() as said:
            trainer.fit(model, labelled(8))
        results.append(trainer.logger["accuracy"])
        assert backend.graphs == (2 if choice else 0) and not said
    assert results[0] == results[1]


def test_every_entry_point_and_no_new_graph_for_a_repeated_call():
    trainer, backend, _ = compiling()
    model = classifier(predict_step=lambda self, batch: self.net(batch[0]))
    trainer.fit(model, labelled(8), labelled(8))
    for call in (trainer.validate, trainer.test, trainer.predict):
        call(model, labelled(8))
    assert (backend.graphs, backend.real_runs) == (3, 10)  # training, validation, and inference mode


def test_the_callback_compiles_without_the_mixin():
    trainer, backend, _ = compiling()
    trainer.fit(module(Bare, training_step=lambda self, batch, index: self.net(batch[0]).sum()), labelled(8))
    assert backend.real_runs == 2


def test_a_module_that_was_compiled_whole_runs_with_a_message():
    def step(self, batch, batch_idx):
        self.mean.update(loss := self.net(batch[0]).sum())
        self.log("mean", self.mean)
        return loss

    trainer, backend, _ = compiling()
    with plugin_warnings() as said:
        trainer.fit(torch.compile(module(training_step=step, mean=tm.MeanMetric())), labelled(8))
    assert backend.real_runs == 2 and len(said) == 1 and "Remove" in said[0]


def test_a_hook_that_is_added_later_fires():
    def add_hook(self):
        self.net[0].register_forward_hook(lambda layer, inputs, output: output * 0)

    def step(self, batch, batch_idx):
        outputs.append(self.net(batch[0]).detach().std(0).sum().item())

    outputs = []
    compiling(max_epochs=2)[0].fit(module(training_step=step, on_train_epoch_end=add_hook), labelled(4))
    assert outputs[0] > 0 == outputs[1]


@pytest.mark.slow
def test_a_hugging_face_model_generates_without_compiling():
    from transformers import GPT2Config, GPT2LMHeadModel

    def step(self, batch, batch_idx):
        if not self.training:
            self.net.generate(batch[:1, :3], max_new_tokens=5, pad_token_id=0)
        return self.net(input_ids=batch, attention_mask=torch.ones_like(batch), labels=batch, use_cache=False).loss

    config = GPT2Config(vocab_size=20, n_positions=32, n_embd=8, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=1)
    batches = [torch.randint(20, shape) for shape in ((4, 6), (4, 9), (4, 4), (3, 12))]
    trainer, _, callback = compiling()
    loader = torch.utils.data.DataLoader(batches, batch_size=None)
    trainer.fit(module(net=GPT2LMHeadModel(config), training_step=step, validation_step=step), loader, loader)
    report = callback.compile_report["net"]
    assert report.calls == 8 and len(report.recompiles) == 2 and report.fallback is None


class Exportable(Mixed):
    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return self(batch[0]).sum()


@pytest.mark.filterwarnings("ignore:.*to_torchscript. has been deprecated")
@pytest.mark.filterwarnings("ignore:Exporting a model while it is in training mode")
def test_export_after_fit():
    import onnx

    compiling()[0].fit(model := Exportable(example_input_array=torch.ones(2, 5)), labelled(8))
    inputs = torch.rand(2, 5)
    torch.testing.assert_close(torch.export.export(model, (inputs,)).module()(inputs), model(inputs))
    if hasattr(torch.jit, "script"):
        torch.testing.assert_close(model.to_torchscript()(inputs), model(inputs))
    model.to_onnx("model.onnx")
    assert "Tanh" in {node.op_type for node in onnx.load("model.onnx").graph.node}


@pytest.mark.parametrize(("saved", "loaded"), [(True, False), (False, True), (True, True)])
@pytest.mark.parametrize("base", [Mixed, Bare])
def test_checkpoints_resume_whichever_side_was_wrapped(saved, loaded, base):
    def make(is_wrapped):
        net = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4))
        return base(net=torch.compile(net, backend="eager") if is_wrapped else net)

    make_trainer(saver := ModelCheckpoint(), plugin=False).fit(old := make(saved), labelled(4))
    make_trainer().fit(new := make(loaded), labelled(4), ckpt_path=saver.best_model_path)
    torch.testing.assert_close(list(new.parameters()), list(old.parameters()))


@needs_torchscript
def test_torchscript_from_a_hook():
    def export(self):
        torch.testing.assert_close(torch.jit.script(self.net)(torch.ones(5)), self.net(torch.ones(5)))

    trainer, backend, _ = compiling()
    trainer.fit(classifier(net=Stack(1).blocks[0], on_train_end=export), labelled(4))
    assert backend.real_runs == 1
