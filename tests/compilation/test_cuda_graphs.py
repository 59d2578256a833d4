"""What CUDA graphs overwrite is copied first. A backend that reuses its memory shows that without a GPU."""

from counting import classifier, like_plain
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func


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


def test_each_step_is_marked():
    from torch._inductor.cudagraph_trees import MarkStepBox

    before = MarkStepBox.mark_step_counter
    like_plain(classifier, PLUGIN, validates=True)
    assert before - MarkStepBox.mark_step_counter == 2 * (3 + 2)
