"""Trains architectures from transformers and torch.nn for three steps, with `compile=True` and on plain Lightning.

No right graph may be rejected, and no graph with a planted fault may pass verification. The faults are an output that
is 1.5 times too large, and a negated or missing gradient in the first, middle or last layer. In float32, every gradient
of every step, and the parameters and buffers at the end, must also agree with plain Lightning's. The models keep their
dropout, and have over 1 MB of parameters, at which DDP cuts a graph into pieces.

With `--syncs`, it counts the host-device syncs of a step on the simulated device instead, beside `torch.compile`'s.
"""

import argparse
import copy
import logging
import os
import re
import sys
import tempfile
import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", GLOO_SOCKET_IFNAME="lo")

import lightning as L
import torch
import transformers
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.data import DataLoader

from lightning_compile_metrics import CompileMetricsCallback, CompileMetricsWarning
from lightning_compile_metrics.compilation.graph import runner
from lightning_compile_metrics.compilation.graph.verifier import GraphVerifier

SIZES = {"hidden_size": 64, "intermediate_size": 2304, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {**SIZES, "vocab_size": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {**TEXT, "num_key_value_heads": 2, "head_dim": 32}
SEQ2SEQ = {"vocab_size": 32, "d_model": 64, "decoder_start_token_id": 1}
WIDE = 256
PRECISIONS = ("32-true", "bf16-mixed", "16-mixed")


def tokens(length=8):
    ids = torch.randint(3, 32, (2, length))
    return {"input_ids": ids, "labels": ids.clone(), "attention_mask": torch.ones_like(ids)}


def sentences():
    return {name: value for name, value in tokens().items() if name != "labels"}


def pictures(size=16):
    return {"pixel_values": torch.randn(4, 3, size, size), "labels": torch.randint(2, (4,))}


def hub(model, batch, recompute=False, **config):
    def make():
        cls = getattr(transformers, model)
        net = cls(cls.config_class(**config)).train()
        if recompute:
            net.activation_checkpointing_enable()
        return net

    return make, batch


def layers(make, *shape):
    return make, lambda: torch.randn(*shape)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.before, self.after = nn.Linear(6, WIDE), nn.Linear(WIDE, 3)
        self.layer = kind(WIDE, WIDE, 2, batch_first=True)

    def forward(self, x):
        return self.after(self.layer(self.before(x).tanh())[0]).tanh()


class BasicBlock(nn.Module):
    """With the in-place sum and ReLUs of torchvision's."""

    def __init__(self, given, made, stride):
        super().__init__()
        self.first, self.relu = convolution(given, made, 3, stride), nn.ReLU(inplace=True)
        self.second = convolution(made, made, 3, 1)
        self.shortcut = nn.Identity() if stride == 1 else convolution(given, made, 1, stride)

    def forward(self, x):
        out = self.second(self.relu(self.first(x)))
        out += self.shortcut(x)
        return self.relu(out)


def convolution(given, made, size, stride):
    return nn.Sequential(nn.Conv2d(given, made, size, stride, size // 2, bias=False), nn.BatchNorm2d(made))


def resnet18(width=16):
    parts, given = [convolution(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], width
    for made in (width, 2 * width, 4 * width, 8 * width):
        parts += [BasicBlock(given, made, made // given), BasicBlock(made, made, 1)]
        given = made
    return nn.Sequential(*parts, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(given, 10))


def around(make):
    return layers(lambda: nn.Sequential(nn.Conv1d(4, WIDE, 3), make(), nn.GELU(), nn.Conv1d(WIDE, WIDE, 5)), 5, 4, 9)


ARCHITECTURES = {
    "GPT-2": hub("GPT2LMHeadModel", tokens, **TEXT, n_inner=2304),
    "GPT-2, checkpointed": hub("GPT2LMHeadModel", tokens, recompute=True, **TEXT, n_inner=2304),
    "Llama": hub("LlamaForCausalLM", tokens, **DECODER),
    "Llama, checkpointed": hub("LlamaForCausalLM", tokens, recompute=True, **DECODER),
    "Mistral": hub("MistralForCausalLM", tokens, **DECODER),
    "Qwen3": hub("Qwen3ForCausalLM", tokens, **DECODER),
    "Gemma 2": hub("Gemma2ForCausalLM", tokens, **DECODER),
    "Mixtral": hub("MixtralForCausalLM", tokens, **DECODER, num_local_experts=4),
    "GPT-NeoX": hub("GPTNeoXForCausalLM", tokens, **TEXT),
    "OPT": hub("OPTForCausalLM", tokens, **TEXT, ffn_dim=2304, word_embed_proj_dim=64),
    "BERT": hub("BertForMaskedLM", tokens, **TEXT),
    "BERT, pooler unused": hub("BertModel", sentences, **TEXT),
    "ALBERT": hub("AlbertForMaskedLM", tokens, **TEXT, embedding_size=8),
    "BigBird": hub(
        "BigBirdForMaskedLM", partial(tokens, 64), **TEXT, block_size=4, num_random_blocks=2, max_position_embeddings=64
    ),
    "DeBERTa v2": hub("DebertaV2ForMaskedLM", tokens, **TEXT),
    "T5": hub("T5ForConditionalGeneration", tokens, **SEQ2SEQ, d_kv=32, d_ff=2304, num_layers=1, num_heads=2),
    "ViT": hub("ViTForImageClassification", pictures, **SIZES, image_size=16, patch_size=8),
    "Swin": hub(
        "SwinForImageClassification", pictures, image_size=16, embed_dim=128, depths=[2], num_heads=[2], window_size=2
    ),
    "ResNet": hub("ResNetForImageClassification", pictures, embedding_size=8, hidden_sizes=[64, 512], depths=[1, 1]),
    "ResNet-50, narrow": hub(
        "ResNetForImageClassification", partial(pictures, 64), embedding_size=16, hidden_sizes=[32, 64, 128, 256]
    ),
    "ResNet-18, in-place ReLUs": layers(resnet18, 8, 3, 64, 64),
    "ConvNeXt": hub("ConvNextForImageClassification", pictures, num_stages=2, hidden_sizes=[8, 192], depths=[1, 1]),
    "LSTM": layers(partial(Recurrent, nn.LSTM), 4, 5, 6),
    "GRU": layers(partial(Recurrent, nn.GRU), 4, 5, 6),
    "RNN": layers(partial(Recurrent, nn.RNN), 4, 5, 6),
    "GRUCell": layers(partial(nn.GRUCell, 6, 2 * WIDE), 4, 6),
    "TransformerEncoderLayer": layers(partial(nn.TransformerEncoderLayer, 64, 2, batch_first=True), 4, 5, 64),
    "BatchNorm, cumulative": around(partial(nn.BatchNorm1d, WIDE, momentum=None)),
    "LazyBatchNorm": around(nn.LazyBatchNorm1d),
    "InstanceNorm with statistics": around(partial(nn.InstanceNorm1d, WIDE, affine=True, track_running_stats=True)),
    "GroupNorm": around(partial(nn.GroupNorm, 2, WIDE)),
    "RMSNorm": around(partial(nn.RMSNorm, 7)),
    "spectral_norm": around(lambda: parametrizations.spectral_norm(nn.Conv1d(WIDE, WIDE, 1))),
    "spectral_norm, as a hook": around(lambda: nn.utils.spectral_norm(nn.Conv1d(WIDE, WIDE, 1))),
    "weight_norm": around(lambda: parametrizations.weight_norm(nn.Conv1d(WIDE, WIDE, 1))),
    "orthogonal": around(lambda: parametrizations.orthogonal(nn.Linear(7, 7))),
}


class Model(L.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net, self.gradients = net, []

    def training_step(self, batch, batch_idx):
        if isinstance(batch, dict):
            output = self.net(**batch)
            return output.loss if "labels" in batch else output.last_hidden_state[..., 0].mean()
        return self.net(batch).square().mean() + self.net(batch + 1).mean()  # twice before one backward pass

    def on_after_backward(self):
        self.gradients.append(
            {name: w.grad if w.grad is None else w.grad.clone() for name, w in self.named_parameters()}
        )

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def fit(make, batch, ranks, rank, callbacks, precision="32-true", steps=3, accelerator="cpu"):
    torch.manual_seed(0)
    model = Model(make())
    if any(map(nn.parameter.is_lazy, model.parameters())) and ranks > 1:  # DDP rejects lazy parameters
        model.net(batch())
    assert sum(w.nbytes for w in model.parameters() if not nn.parameter.is_lazy(w)) > 2**20, "it is too small"
    torch.manual_seed(rank)
    batches = [batch() for _ in range(steps)]
    options = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False)
    if ranks > 1:
        options.update(devices=ranks, strategy=DDPStrategy(find_unused_parameters=True, broadcast_buffers=False))
    if precision == "16-mixed":  # Lightning would take bfloat16 on a CPU
        options["plugins"] = MixedPrecision(precision, accelerator, torch.amp.GradScaler(accelerator))
    else:
        options["precision"] = precision
    trainer = L.Trainer(
        accelerator=accelerator, max_epochs=1, callbacks=callbacks, use_distributed_sampler=False, **options
    )
    trainer.fit(model, DataLoader(batches, batch_size=None))
    return model.gradients, model.state_dict()


def with_a_scaled_output(compiled, *inputs):
    outputs = list(compiled(*inputs))
    place = next(place for place, output in enumerate(outputs) if getattr(output, "requires_grad", False))
    outputs[place] = outputs[place] + outputs[place].detach() / 2  # the gradients stay right
    return outputs


def with_a_wrong_gradient(index, factor, compiled, *inputs):
    inputs[index].register_hook(lambda gradient: factor * gradient)
    return compiled(*inputs)


@contextmanager
def observing(counts):
    """Counts the comparisons with Python, and has each verification also judge the graph with planted faults.

    The faults wrap the compiled graph, so that they cost no further compile.
    """

    def compare(verifier, compiled, probe, *settings):
        inputs, reached = verifier._inputs, probe.lineage.reached_inputs(probe.lineage.computed)  # noqa: SLF001
        weights = [i for i, value in enumerate(inputs) if reached[i] and isinstance(value, nn.Parameter)]
        matrices = [index for index in weights if inputs[index].ndim > 1]
        faults = [with_a_scaled_output] if probe.lineage.computed else []
        for index in {matrices[0], matrices[len(matrices) // 2], matrices[-1]} if matrices else ():
            faults += [partial(with_a_wrong_gradient, index, factor) for factor in (-1, 0)]
        for fault in faults:
            differing, unclear = verify(verifier, partial(fault, compiled), probe, *settings)
            counts["faults found" if differing else "faults inconclusive" if unclear else "faults MISSED"] += 1
        return verify(verifier, compiled, probe, *settings)

    def compare_with_python(*arguments):
        counts["comparisons with Python"] += 1
        return difference_from_python(*arguments)

    verify, difference_from_python = GraphVerifier.compare, runner.difference_from_python
    with (
        mock.patch.object(GraphVerifier, "compare", compare),
        mock.patch.object(runner, "difference_from_python", compare_with_python),
    ):
        yield


def compare(train, compiled, plain, callback):
    """Raise if the compiled run differs. Rounding can flip a ReLU in float32, so float64 has the last word."""
    try:
        torch.testing.assert_close(compiled, plain, atol=1e-4, rtol=1e-3)
        return ""
    except AssertionError:
        in_float64 = copy.copy(callback)
        torch.testing.assert_close(train([in_float64], "64-true"), train([], "64-true"), atol=1e-8, rtol=1e-6)
        assert all(report.checked and not report.fallback for report in in_float64.compile_report.values())
        return ", equal only in float64"


def verified(train, backend, precision, counts):
    """One word, which is in capitals for a fault, and the details."""
    try:
        plain = train([], precision)
    except RuntimeError as error:
        return "unsupported", f"plain Lightning raises {error}"
    callback, note = CompileMetricsCallback(compile=True, compile_kwargs={"backend": backend}), ""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", CompileMetricsWarning)
        try:
            with observing(counts):
                compiled = train([callback], precision)
            if precision == "32-true":
                note = compare(train, compiled, plain, callback)
        except Exception as error:
            return "WRONG" if isinstance(error, AssertionError) else "FAILED", str(error)
    said = [str(warning.message) for warning in caught if warning.category is CompileMetricsWarning]
    reports = callback.compile_report.values()
    if counts["faults MISSED"]:
        return "MISSED", "a graph with a planted fault was checked"
    if alarms := [r.fallback for r in reports if re.search("differs from|raised", r.fallback or "")]:
        return "ALARM", alarms[0]
    if unchecked := {reason for report in reports for reason in report.unchecked}:
        is_inconclusive = all(reason.startswith("inconclusive") for reason in unchecked)
        return "inconclusive" if is_inconclusive else "UNVERIFIED", "; ".join(unchecked)
    if not (running := [report for report in reports if report.checked and not report.fallback]):
        return "eager", "; ".join(said[:1])
    share, graphs = sum(report.weights for report in running), sum(report.checked for report in running)
    return "checked", "; ".join([f"{share:.0%} in {graphs} graphs{note}", *said[:1]])


class Syncs(L.Callback):
    """Counts those of the last step, which is not timed, and neither compiles nor compares."""

    STEPS = 20

    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        import simulator

        self.watching = ExitStack()
        self.seen = self.watching.enter_context(simulator.watch())

    def on_train_batch_end(self, *_):
        self.watching.close()


class PlainCompile(L.Callback):
    def on_fit_start(self, trainer, model):
        model.net.compile(backend="aot_eager")


def synced(train, backend, precision, counts):
    """Inductor has no code generator for the simulated device."""
    for name, callback in {
        "torch.compile": PlainCompile(),
        "the callback": CompileMetricsCallback(compile=True, compile_kwargs={"backend": "aot_eager"}),
    }.items():
        torch.compiler.reset()
        try:
            train([syncs := Syncs(), callback], precision, Syncs.STEPS, "sim")
        except Exception as error:
            return "unsupported" if name == "torch.compile" else "FAILED", f"{name} raises {error}"
        counts[f"syncs of {name}"] = len(syncs.seen.waits)
    if counts["syncs of the callback"] > counts["syncs of torch.compile"]:
        return "MORE", "; ".join(syncs.seen.places())
    return "no more", ""


def listed(counts):
    return ", ".join(f"{count} {word}" for word, count in counts.items())


def sweep(rank, arguments, folder):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    logging.disable(logging.INFO)
    ranks, has_failed = arguments.ranks, False
    if arguments.syncs:
        sys.path.append(str(Path(__file__).parents[1] / "tests/simulated_device"))
        import simulator  # noqa: F401
    if ranks > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1")
        torch.distributed.init_process_group("gloo", f"file://{folder}/rendezvous", world_size=ranks, rank=rank)
    for precision in arguments.precision or PRECISIONS:
        words, totals = Counter(), Counter()
        for name in arguments.names or ARCHITECTURES:
            torch.compiler.reset()
            train, counts = partial(fit, *ARCHITECTURES[name], ranks, rank), Counter()
            word, details = (synced if arguments.syncs else verified)(train, arguments.backend, precision, counts)
            words[word] += 1
            totals.update(counts)
            if rank == 0 or word.isupper():
                details = " ".join(details.split())[:300]
                print(f"{precision:11}{name:30}{word:13}{listed(counts)}. {details}", flush=True)
        if rank == 0:
            print(f"{precision}, {words.total()} architectures: {listed(words)}. In all: {listed(totals)}\n")
        has_failed |= any(word.isupper() for word in words)
    sys.exit(has_failed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="by default, all architectures")
    parser.add_argument("--ranks", type=int, default=1, help="more than one trains under DDP")
    parser.add_argument("--backend", default="inductor")
    parser.add_argument("--precision", action="append", choices=PRECISIONS, help="by default, all; can be repeated")
    parser.add_argument("--syncs", action="store_true", help="count host-device syncs, which needs g++")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(sweep, (arguments, folder), arguments.ranks, start_method="fork")


if __name__ == "__main__":
    main()
