"""A few steps of fine-tuning distilgpt2 on text of varying length, with perplexity and generated samples.

Needs transformers, and downloads the model (about 350 MB). Writes to ./outputs/finetune_gpt2.
"""

import pydoc_data.topics
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import CSVLogger
from torch import Tensor
from torch.utils.data import DataLoader
from torchmetrics.text import Perplexity
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_compile_metrics import CompileMetricsCallback, CompileMetricsMixin

MODEL = "distilbert/distilgpt2"
PROMPTS = ["A function definition", "When an exception"]
IGNORED = -100


class LanguageModel(CompileMetricsMixin, L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
        self.model = AutoModelForCausalLM.from_pretrained(MODEL).train()
        self.perplexity = Perplexity(ignore_index=IGNORED)

    def encode(self, texts: list[str]) -> dict[str, Tensor]:
        return dict(self.tokenizer(texts, padding=True, truncation=True, max_length=64, return_tensors="pt"))

    def next_tokens(self, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        logits = self.model(**batch, use_cache=False).logits
        return logits[:, :-1], batch["input_ids"].masked_fill(batch["attention_mask"] == 0, IGNORED)[:, 1:]

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        logits, targets = self.next_tokens(batch)
        loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=IGNORED)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: dict[str, Tensor], batch_idx: int) -> None:
        self.perplexity.update(*self.next_tokens(batch))
        self.log("val_perplexity", self.perplexity, prog_bar=True)

    def on_validation_epoch_end(self) -> None:
        options: dict[str, Any] = {"max_new_tokens": 16, "pad_token_id": self.tokenizer.eos_token_id}
        prompts = [self.tokenizer(prompt, return_tensors="pt").to(self.device) for prompt in PROMPTS]
        texts = [self.tokenizer.decode(self.model.generate(**prompt, **options)[0]) for prompt in prompts]
        self.log_rows("samples", {"prompt": PROMPTS, "text": texts})

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=5e-5)


def sentences() -> list[str]:
    """From the language reference that ships with Python."""
    text = " ".join(" ".join(pydoc_data.topics.topics[topic].split()) for topic in ("function", "try", "class"))
    return [f"{line}." for line in text.split(". ") if 30 < len(line) < 200 and line[0].isupper() and "::=" not in line]


def main() -> None:
    L.seed_everything(0)
    model, callback, logger = (
        LanguageModel(),
        CompileMetricsCallback(compile=True),
        CSVLogger("outputs", name="finetune_gpt2"),
    )
    texts = sentences()
    trainer = L.Trainer(
        max_epochs=2, devices=1, log_every_n_steps=1, logger=logger, callbacks=[callback], enable_checkpointing=False
    )
    # 25 sentences in batches of 4 end with a batch of one, for which torch needs a graph of its own.
    trainer.fit(
        model, DataLoader(texts[:25], 4, collate_fn=model.encode), DataLoader(texts[25:35], 4, collate_fn=model.encode)
    )
    print(f"\nValidation perplexity: {trainer.callback_metrics['val_perplexity']:.1f}")
    report = callback.compile_report["model"]
    print(f"Graphs compiled: {report.graphs}, of which {report.checked} were checked against eager execution")
    print(f"Generated samples: {logger.log_dir}/artifacts/samples")


if __name__ == "__main__":
    main()
