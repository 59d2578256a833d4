"""A hook may export the model within an epoch, as on plain Lightning."""

import lightning as L
import pytest
import torch
from counting import like_plain, needs_torchscript
from torch import nn

PROBE = torch.ones(4, 5)


class Servable(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(5, 4), nn.Tanh())

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return self(batch[0]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.filterwarnings("ignore:.*(torch.jit|to_torchscript).*deprecated")
@pytest.mark.parametrize(
    ("hook", "export"),
    [
        pytest.param("on_before_backward", lambda model: torch.jit.script(model.net), marks=needs_torchscript),
        pytest.param("on_train_batch_start", lambda model: model.to_torchscript(), marks=needs_torchscript),
        pytest.param(
            "on_before_backward",
            lambda model: torch.jit.trace(model.net, PROBE, check_trace=False),
            marks=needs_torchscript,
        ),
        ("on_before_backward", lambda model: torch.export.export(model.net, (PROBE,)).module()),
    ],
)
def test_an_export_within_an_epoch(hook, export):
    def run_exported(self, trainer, model, *args):
        if trainer.global_step == 1:
            results.append(export(model)(PROBE).detach())

    results = []
    outcome = like_plain(Servable, callbacks=lambda: [type("Exporter", (L.Callback,), {hook: run_exported})()])
    torch.testing.assert_close(*results)
    assert outcome.backend.graphs == 1 and outcome.report["net"].steps == 6 and not outcome.said
