"""Trains architectures from transformers and torch.nn for three steps, with the plugin's defaults and without it.

Every gradient of every step, and the weights and buffers at the end, must agree, and no graph may be refused.
"""

import logging
import os
import sys
import warnings
from collections import Counter
from functools import partial

os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

import lightning as L
import torch
import transformers
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.data import DataLoader

from lightning_compile_metrics import CompileMetricsCallback, CompileMetricsWarning

SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {**SIZES, "vocab_size": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {**TEXT, "num_key_value_heads": 2, "head_dim": 8}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
SEQ2SEQ = {"vocab_size": 32, "d_model": 16, "decoder_start_token_id": 1}


def tokens():
    ids = torch.randint(3, 32, (2, 8))
    return {"input_ids": ids, "labels": ids.clone(), "attention_mask": torch.ones_like(ids)}


def pictures():
    return {"pixel_values": torch.randn(4, 3, 16, 16), "labels": torch.randint(2, (4,))}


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
        self.before, self.layer, self.after = nn.Linear(6, 6), kind(6, 6, 2, batch_first=True), nn.Linear(6, 3)

    def forward(self, x):
        return self.after(self.layer(self.before(x).tanh())[0]).tanh()


def around(make):
    return layers(lambda: nn.Sequential(nn.Conv1d(4, 4, 3), make(), nn.GELU(), nn.Conv1d(4, 4, 3)), 5, 4, 9)


ARCHITECTURES = {
    "GPT-2": hub("GPT2LMHeadModel", tokens, **TEXT),
    "GPT-2, checkpointed": hub("GPT2LMHeadModel", tokens, recompute=True, **TEXT),
    "Llama": hub("LlamaForCausalLM", tokens, **DECODER),
    "Llama, checkpointed": hub("LlamaForCausalLM", tokens, recompute=True, **DECODER),
    "Qwen3": hub("Qwen3ForCausalLM", tokens, **DECODER),
    "Gemma 2": hub("Gemma2ForCausalLM", tokens, **DECODER),
    "Mixtral": hub("MixtralForCausalLM", tokens, **DECODER, num_local_experts=4),
    "GPT-NeoX": hub("GPTNeoXForCausalLM", tokens, **TEXT),
    "OPT": hub("OPTForCausalLM", tokens, **TEXT, ffn_dim=32, word_embed_proj_dim=16),
    "BERT": hub("BertForMaskedLM", tokens, **TEXT, **NO_DROPOUT),
    "ALBERT": hub("AlbertForMaskedLM", tokens, **TEXT, embedding_size=8),
    "DeBERTa v2": hub("DebertaV2ForMaskedLM", tokens, **TEXT),
    "T5": hub("T5ForConditionalGeneration", tokens, **SEQ2SEQ, d_kv=8, d_ff=32, num_layers=1, num_heads=2),
    "ViT": hub("ViTForImageClassification", pictures, **SIZES, image_size=16, patch_size=8),
    "Swin": hub(
        "SwinForImageClassification", pictures, image_size=16, embed_dim=8, depths=[2], num_heads=[2], window_size=2
    ),
    "ResNet": hub("ResNetForImageClassification", pictures, embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]),
    "ConvNeXt": hub("ConvNextForImageClassification", pictures, num_stages=2, hidden_sizes=[8, 16], depths=[1, 1]),
    "LSTM": layers(partial(Recurrent, nn.LSTM), 4, 5, 6),
    "GRU": layers(partial(Recurrent, nn.GRU), 4, 5, 6),
    "RNN": layers(partial(Recurrent, nn.RNN), 4, 5, 6),
    "GRUCell": layers(partial(nn.GRUCell, 6, 6), 4, 6),
    "TransformerEncoderLayer": layers(partial(nn.TransformerEncoderLayer, 8, 2, 16, batch_first=True), 4, 5, 8),
    "BatchNorm, cumulative": around(partial(nn.BatchNorm1d, 4, momentum=None)),
    "LazyBatchNorm": around(nn.LazyBatchNorm1d),
    "InstanceNorm with statistics": around(partial(nn.InstanceNorm1d, 4, affine=True, track_running_stats=True)),
    "GroupNorm": around(partial(nn.GroupNorm, 2, 4)),
    "RMSNorm": around(partial(nn.RMSNorm, 7)),
    "spectral_norm": around(lambda: parametrizations.spectral_norm(nn.Conv1d(4, 4, 1))),
    "spectral_norm, as a hook": around(lambda: nn.utils.spectral_norm(nn.Conv1d(4, 4, 1))),
    "weight_norm": around(lambda: parametrizations.weight_norm(nn.Conv1d(4, 4, 1))),
    "orthogonal": around(lambda: parametrizations.orthogonal(nn.Linear(7, 7))),
}


class Model(L.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net, self.gradients = net, []

    def training_step(self, batch, batch_idx):
        if isinstance(batch, dict):
            return self.net(**batch).loss
        return self.net(batch).square().mean() + self.net(batch + 1).mean()  # twice before one backward pass

    def on_after_backward(self):
        self.gradients.append(
            {name: w.grad if w.grad is None else w.grad.clone() for name, w in self.named_parameters()}
        )

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def fit(make, batch, callbacks):
    torch.manual_seed(0)
    model, batches = Model(make()), [batch() for _ in range(3)]
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False)
    trainer = L.Trainer(accelerator="cpu", max_epochs=1, callbacks=callbacks, **quiet)
    trainer.fit(model, DataLoader(batches, batch_size=None))
    return model.gradients, model.state_dict()


def outcome(make, batch):
    """One word, and the details."""
    torch.compiler.reset()
    plain, plugin = fit(make, batch, []), CompileMetricsCallback()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", CompileMetricsWarning)
        try:
            torch.testing.assert_close(fit(make, batch, [plugin]), plain, atol=1e-4, rtol=1e-3)
        except Exception as error:
            return "WRONG" if isinstance(error, AssertionError) else "FAILED", " ".join(str(error).split())[:300]
    said = [str(warning.message) for warning in caught if warning.category is CompileMetricsWarning]
    if any("differs from eager" in text for text in said):
        return "ALARM", said[0]
    running = [report for report in plugin.compile_report.values() if report.graphs and not report.fallback]
    if not running:
        return "eager", said[0]
    unchecked = {reason for report in running for reason in report.unchecked}
    share, graphs = sum(report.weights for report in running), sum(report.graphs for report in running)
    return "compiled" if unchecked else "compiled and checked", "; ".join(
        [f"{share:.0%} in {graphs} graphs", *unchecked]
    )


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    logging.disable(logging.INFO)
    counts = Counter()
    for name in sys.argv[1:] or ARCHITECTURES:
        word, details = outcome(*ARCHITECTURES[name])
        counts[word] += 1
        print(f"{name:30} {word:21} {details}", flush=True)
    print(f"\n{counts.total()} architectures:", ", ".join(f"{count} {word}" for word, count in counts.items()))
    sys.exit(any(word.isupper() for word in counts))


if __name__ == "__main__":
    main()
