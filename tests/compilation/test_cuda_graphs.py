"""What CUDA graphs overwrite is copied first. A backend that reuses its memory shows that without a GPU."""

from counting import classifier, like_plain
from support import labelled, make_trainer
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor.cudagraph_trees import MarkStepBox


def reusing_memory(graph, inputs):
    """Like a CUDA graph, each run overwrites what the last one returned."""
    memory = []

    def run(*args):
        results = graph(*args)
        memory[:] = memory or [None if result is None else result.clone() for result in results]
        return [None if own is None else own.data.copy_(result) for own, result in zip(memory, results)]

    return make_boxed_func(run)


def backend(graph, inputs, **settings):
    return aot_autograd(fw_compiler=reusing_memory)(graph, inputs)


PLUGIN = {"compile_kwargs": {"backend": backend, "mode": "reduce-overhead"}}


def test_kept_outputs_and_accumulated_gradients_survive():
    def step(self, batch, batch_idx):
        self.seen.append((logits := self.net(batch[0])).detach())
        return logits.square().mean()

    def make():
        return classifier(training_step=step, validation_step=step, seen=[])

    outcome = like_plain(make, PLUGIN, validates=True, accumulate_grad_batches=3)
    assert not outcome.said and outcome.report["net"].checked == 2
    assert outcome.report["net"].without_cuda_graphs == "it does not run on a CUDA device"


def marks_seen(step, **members):
    def recording_step(self, batch, batch_idx):
        marks.append(-MarkStepBox.mark_step_counter)
        return step(self, batch[0])

    marks = []
    make_trainer(plugin=PLUGIN).fit(classifier(training_step=recording_step, **members), labelled(16))
    assert MarkStepBox.mark_step_counter == 0, "torch must find the steps of the user's own graphs again"
    return marks


def test_each_step_is_marked():
    assert marks_seen(lambda self, x: self.net(x).sum()) == [1, 2, 3, 4]


def test_no_step_is_marked_while_an_earlier_loss_awaits_its_backward_pass():
    def step(self, x):
        self.losses.append(self.net(x).sum())
        if len(self.losses) == 2:
            self.manual_backward(self.losses.pop() + self.losses.pop())

    assert marks_seen(step, losses=[], automatic_optimization=False) == [1, 1, 2, 2]
