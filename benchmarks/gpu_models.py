"""The workloads of the GPU benchmark: a model, and an epoch of batches on the device."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .training import Batches

VOCABULARY, CLASSES = 50304, 100


class Block(nn.Module):
    def __init__(self, width: int, is_causal: bool) -> None:
        super().__init__()
        self.norm1, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.norm2, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.is_causal = is_causal

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=self.is_causal).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Transformer(nn.Module):
    def __init__(self, layers: int, per_token: bool, width: int = 768) -> None:
        super().__init__()
        self.embed, self.norm = nn.Embedding(VOCABULARY, width), nn.LayerNorm(width)
        self.blocks = nn.Sequential(*(Block(width, per_token) for _ in range(layers)))
        self.head, self.per_token = nn.Linear(width, VOCABULARY if per_token else CLASSES, bias=False), per_token

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.norm(self.blocks(self.embed(tokens)))
        return self.head(x if self.per_token else x.mean(1))


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU(), nn.Linear(256, CLASSES))


def resnet18() -> nn.Module:
    from transformers import ResNetConfig, ResNetModel

    class ResNet(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.body = ResNetModel(ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]))
            self.head = nn.Linear(512, CLASSES)

        def forward(self, pictures: Tensor) -> Tensor:
            return self.head(self.body(pictures).pooler_output.flatten(1))

    return ResNet().to(memory_format=torch.channels_last)


def _pictures() -> tuple[Tensor, Tensor]:
    return torch.randn(256, 3, 64, 64).contiguous(memory_format=torch.channels_last), torch.randint(CLASSES, (256,))


WORKLOADS: dict[str, tuple[Callable[[], nn.Module], Callable[[], tuple[Tensor, Tensor]]]] = {
    "mlp": (mlp, lambda: (torch.randn(128, 64), torch.randint(CLASSES, (128,)))),
    "resnet18": (resnet18, _pictures),
    # The sizes of BERT-base and of distilgpt2.
    "encoder": (
        lambda: Transformer(12, per_token=False),
        lambda: (torch.randint(VOCABULARY, (32, 128)), torch.randint(CLASSES, (32,))),
    ),
    "gpt": (lambda: Transformer(6, per_token=True), lambda: tuple(torch.randint(VOCABULARY, (2, 8, 1024)))),
}


def workload(name: str, device: str, steps: int) -> tuple[nn.Module, Batches]:
    torch.manual_seed(0)
    make_net, make_batch = WORKLOADS[name]
    batches = [make_batch() for _ in range(steps)]
    return make_net().to(device), [(inputs.to(device), labels.to(device)) for inputs, labels in batches]
