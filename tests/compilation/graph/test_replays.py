"""An eager replay of a graph runs under the settings of its forward, and keeps no more than eager code would."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from counting import Backend, like_plain
from lightning.pytorch.plugins import MixedPrecision
from nets import AOT_EAGER, Net, program
from support import labelled, make_trainer, peak_bytes, plugin_warnings
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint


def penalty(score, x):
    return torch.autograd.grad(score.sum(), x, create_graph=True)[0].square().mean()


def attends(self, x):
    hidden = self.layer(x)[None, None]
    return F.scaled_dot_product_attention(hidden, hidden, hidden)


@pytest.mark.parametrize("first_step", [0, 1])
def test_a_penalty_through_attention_uses_the_kernel_that_its_call_chose(first_step):
    def step(self, x, index):
        if index < first_step:
            return self.net(x.requires_grad_()).sum()
        with sdpa_kernel(SDPBackend.MATH):
            score = self.net(x.requires_grad_())
        return penalty(score, x)

    like_plain(lambda: program(Net(attends), step), max_epochs=1)


def test_true_half_precision_sets_the_default_dtype_for_the_forward_only():
    def step(self, x, index):
        self.score = self.net(x).sum()
        return self.score

    def look(self, loss):
        self.seen.append(torch.autograd.grad(loss, self.net.layer.weight, create_graph=True)[0].detach())

    def make():
        net = Net(lambda self, x: self.layer(x).tanh() @ torch.ones(5, 2))
        return program(net, step, on_before_backward=look, seen=[])

    like_plain(make, precision="bf16-true", tolerance=0.05, max_epochs=1)


def watched(memories, tensor):
    memories.append(StorageWeakRef(tensor.untyped_storage()))
    return tensor


def alive(memories):
    return sum(not memory.expired() for memory in memories)


def two_heads(self, x):
    return self.layer(x).tanh(), self.other(x).tanh()


def test_losses_that_are_kept_do_not_keep_their_batches():
    def step(self, x, index):
        self.losses.append(self.net(watched(batches, x.clone()))[0].sum())
        return self.losses[-1]

    batches, model = [], program(Net(two_heads, other=nn.Linear(5, 5)), step, losses=[])
    make_trainer(plugin=AOT_EAGER).fit(model, labelled(40))
    assert alive(batches) <= 1


def test_an_output_that_was_unused_before_may_still_get_a_backward_pass_of_its_own():
    def step(self, x, index):
        self.zero_grad()
        first, second = (output.sum() for output in self.net(x))
        self.manual_backward(first)
        if index == 2:
            self.manual_backward(second)
        self.optimizers().step()

    like_plain(lambda: program(Net(two_heads, other=nn.Linear(5, 5)), step, automatic_optimization=False))


@pytest.mark.parametrize("has_penalty", [False, True])
def test_a_checkpoint_frees_the_inputs_of_the_calls_within_it(has_penalty):
    def step(self, x, index):
        def segment(x):
            for _ in range(4):
                x = watched(activations, self.net(x)[0])
            return x

        activations = []
        score = checkpoint(segment, x.requires_grad_(), use_reentrant=False)
        self.seen.append(alive(activations))
        return penalty(score, x) if has_penalty else score.sum()

    like_plain(lambda: program(Net(two_heads, other=nn.Linear(5, 5)), step, seen=[]), max_epochs=1)


@pytest.mark.parametrize(
    ("tiles", "are_kept", "stays_compiled"), [(3, False, True), (9, True, True), (9, False, False)]
)
def test_tiles_for_a_frozen_backbone_do_not_pile_up(tiles, are_kept, stays_compiled):
    def step(self, x, index):
        memories, image = [], torch.randn(tiles, 4, 100)
        inputs = iter(image) if are_kept else (watched(memories, tile.clone()) for tile in image)
        loss = sum(self.net(tile).sum() for tile in inputs)
        assert alive(memories) <= 5
        return loss

    def make():
        return program(nn.Sequential(nn.Linear(100, 5).requires_grad_(False), nn.Linear(5, 1)), step)

    assert bool(like_plain(make, max_epochs=1).said) != stays_compiled


def test_views_of_a_flat_parameter_are_not_copied():
    """As FSDP gives them to a module, and frees them after its forward."""

    def backend(graph, inputs):
        compiled = Backend()(graph, inputs)
        return lambda *args: (addresses.update(arg.data_ptr() for arg in args if arg.ndim == 2), compiled(*args))[1]

    def step(self, x, index):
        self.net.table = self.flat[:50].view(10, 5)
        return self.net(x.argmax(1)).square().sum()

    addresses, net = set(), Net(lambda self, rows: F.embedding(rows, self.table))
    model = program(net, step, flat=nn.Parameter(torch.randn(60)))
    make_trainer(plugin={"compile": "net", "compile_kwargs": {"backend": backend}}).fit(model, labelled(12))
    assert addresses == {model.flat.data_ptr()}


def test_a_memory_bank_is_never_held_more_than_three_times_over():
    def forward(self, x):
        before = self.bank[rows := torch.arange(4)]
        self.bank[rows] = x
        return self.layer(x) - before

    model = program(Net(forward, bank=torch.zeros(500_000, 5)))
    with plugin_warnings() as said:
        peak = peak_bytes(lambda: make_trainer(plugin=AOT_EAGER).fit(model, labelled(8)))
    assert not said and peak < 3.5 * model.net.bank.nbytes


@pytest.mark.parametrize("scale", [2.0**14, 2.0**15, 2.0**17], ids=["large norm", "overflow inside", "overflow"])
def test_loss_scaling_neither_repeats_a_graph_nor_ends_the_run(scale):
    def step(self, x, index):
        loss = self.net(self.stem(x * 0 + 1))[0].float().sum()
        with torch.no_grad():
            self.net.layer.weight.mul_(0.99)  # so that a replay would fail
        return loss

    def fit(plugin):
        torch.manual_seed(0)
        net = Net(lambda self, x: (self.layer(x * 1), self.other(x)), other=nn.Linear(5, 5))
        scaler = torch.amp.GradScaler("cpu", init_scale=scale)
        model = program(net, step, stem=nn.Linear(5, 5))
        make_trainer(plugin=plugin, plugins=[MixedPrecision("16-mixed", "cpu", scaler)]).fit(model, labelled(4, 1))
        return model.state_dict(), scaler.get_scale()

    torch.testing.assert_close(fit(AOT_EAGER), fit(False), atol=1e-2, rtol=1e-2)


def test_the_graphs_of_a_finished_trial_are_freed():
    def backend(graph, inputs):
        made.append(weakref.ref(run := Backend()(graph, inputs)))
        return run

    def forward(self, x):
        x = self.layer(x)
        torch._dynamo.graph_break()
        return x.tanh()

    made = []
    make_trainer(plugin={"compile_kwargs": {"backend": backend}}).fit(program(Net(forward)), labelled(4))
    gc.collect()  # the module, and with it its compiled function
    gc.collect()
    assert len(made) == 2 and not any(run() for run in made)
