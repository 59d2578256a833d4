"""A job survives compiled code that fails, a signal during tracing, and warnings that are errors."""

import itertools
import os
import signal
import warnings

import pytest
import torch
from counting import Backend, classifier, like_plain
from nets import Net
from support import distributed, labelled, make_trainer
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils.checkpoint import checkpoint

TRITON = RuntimeError("Triton Error [CUDA]: out of memory")


def failing(where, error, first_call=2):
    """It raises once its work is done, from this call on. Verification makes call 0."""

    def compiler(graph, examples):
        def run(*inputs):
            outputs = graph(*inputs)
            if next(calls) >= first_call:
                raise type(error)(*error.args)
            return outputs

        calls = itertools.count()
        return make_boxed_func(run)

    compilers = dict.fromkeys(["fw_compiler", "bw_compiler"], lambda graph, _: make_boxed_func(graph))
    options = {"keep_inference_input_mutations": True, "partition_fn": min_cut_rematerialization_partition}
    return {"compile_kwargs": {"backend": aot_autograd(**compilers | {where: compiler}, **options)}}


def normed():
    return classifier(net=nn.Sequential(nn.Linear(5, 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 4)))


@pytest.mark.parametrize("where", ["fw_compiler", "bw_compiler"])
@pytest.mark.parametrize(
    ("error", "words"),
    [(torch.OutOfMemoryError(), "ran out of memory"), (KeyError("a"), "KeyError")],
)
def test_the_step_in_which_compiled_code_fails_and_the_rest_run_eagerly(where, error, words):
    outcome = like_plain(normed, failing(where, error), accumulate_grad_batches=2)
    assert [words in text for text in outcome.said] == [True] and outcome.report["net"].calls == 2


def test_one_of_several_checkpointed_blocks_runs_out_of_memory():
    def step(self, batch, batch_idx):
        x = batch[0].requires_grad_()
        for block in self.net:
            x = checkpoint(block, x, use_reentrant=False)
        return x.square().mean()

    def backend(graph, examples):
        def run(*inputs):
            if next(calls) == 2:
                raise torch.OutOfMemoryError
            return compiled(*inputs)

        calls, compiled = itertools.count(), Backend()(graph, examples)
        return run

    def make():
        blocks = (Net(lambda self, x: self.layer(x).tanh().sin()) for _ in range(3))
        return classifier(net=nn.Sequential(*blocks), training_step=step)

    (text,) = like_plain(make, {"regional": True, "compile_kwargs": {"backend": backend}}).said
    assert "ran out of memory" in text


def test_one_rank_runs_out_of_memory():
    def work(rank, options):
        outcomes = [
            like_plain(normed, failing(where, TRITON, 2 if rank else 99), **options)
            for where in ("fw_compiler", "bw_compiler")
        ]
        return ["memory" in (outcome.report["net"].fallback or "") for outcome in outcomes]

    assert distributed(2, work) == [[False, False], [True, True]]


def test_a_signal_during_compiling_is_handled_after_it():
    def backend(graph, examples):
        os.kill(os.getpid(), signal.SIGUSR1)
        return Backend()(graph, examples)

    def handler(number, frame):
        raise SystemExit(f"tracing: {torch._guards.TracingContext.try_get() is not None}")

    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(SystemExit, match="tracing: False"):
            make_trainer(plugin={"compile_kwargs": {"backend": backend}}).fit(classifier(), labelled(4))
        assert signal.getsignal(signal.SIGUSR1) is handler
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_torchs_warnings_during_compiling_are_no_errors():
    def backend(graph, examples):
        warnings.warn("an API that inductor uses is deprecated", DeprecationWarning, stacklevel=2)
        return Backend()(graph, examples)

    trainer = make_trainer(plugin={"compile_kwargs": {"backend": backend}})
    trainer.fit(classifier(), labelled(4))  # under the suite's `filterwarnings = error`
    assert trainer.callbacks[0].compile_report["net"].checked
    with pytest.raises(DeprecationWarning):
        warnings.warn_explicit("later", DeprecationWarning, "file.py", 1, module="torch.nn")
