"""Ready-made model outputs for `fields.py`. Each function returns one batch."""

import random
import string

import torch
from torch import Tensor

_LETTERS = random.Random(0)
WORDS = ["".join(_LETTERS.choices(string.ascii_lowercase, k=_LETTERS.randint(2, 7))) for _ in range(800)]


def classified(classes: int, size: int, *pixels: int, ignored: int | None = None) -> tuple[Tensor, Tensor]:
    """Logits that favour the true class, and labels of which a tenth are `ignored`."""
    labels = torch.randint(classes, (size, *pixels))
    logits = torch.randn(size, classes, *pixels).scatter(1, labels[:, None], 2 + torch.randn(size, 1, *pixels))
    if ignored is not None:
        labels[torch.rand(labels.shape) < 0.1] = ignored
    return logits, labels


def tokens(vocabulary: int, sequences: int, length: int) -> tuple[Tensor, Tensor]:
    logits, labels = classified(vocabulary, sequences * length, ignored=-100)
    return logits.unflatten(0, (sequences, length)), labels.view(sequences, length)


def label_maps(classes: int, *shape: int) -> tuple[Tensor, Tensor]:
    labels = torch.randint(classes, shape)
    return torch.where(torch.rand(shape) < 0.25, labels.flip(0), labels), labels


def discs(size: int, side: int) -> tuple[Tensor, Tensor]:
    """Masks of one round object each."""
    distances = (torch.arange(side) - side / 2).square()
    masks = (distances + distances[:, None] < (side / 4 + 5 * torch.rand(size, 1, 1)) ** 2).long()
    return masks.roll(4, 2), masks


def flags(share: float, dtype: torch.dtype, *shape: int) -> tuple[Tensor, Tensor]:
    """Logits, and binary labels of which `share` are positive."""
    labels = torch.bernoulli(torch.full(shape, share))
    return torch.normal(3 * labels - 2), labels.to(dtype)


def estimates(*shape: int) -> tuple[Tensor, Tensor]:
    """Values between 0 and 1, with noise and without."""
    true = torch.rand(shape)
    return torch.normal(true, 0.1).clamp(0, 1), true


def search_results(queries: int, documents: int) -> tuple[Tensor, Tensor, Tensor]:
    scores, relevant = flags(0.1, torch.int64, queries * documents)
    ids = random.randrange(10**6) * queries + torch.arange(queries)
    return scores.sigmoid(), relevant, ids.repeat_interleave(documents)


def transcripts(size: int, length: int) -> tuple[list[str], list[str]]:
    """Sentences of about `length` words, with a fifth of their words wrong and without."""
    true = [random.choices(WORDS, k=round(length * random.uniform(0.5, 1.5))) for _ in range(size)]
    heard = [[random.choice(WORDS) if random.random() < 0.2 else word for word in words] for words in true]
    return [" ".join(words) for words in heard], [" ".join(words) for words in true]


def translations(size: int, length: int) -> tuple[list[str], list[list[str]]]:
    predicted, true = transcripts(size, length)
    return predicted, [[sentence] for sentence in true]


def detections(images: int, classes: int) -> tuple[list[dict[str, Tensor]], ...]:
    """Eight objects in each image, and twelve guesses near each, as x, y, width and height."""
    found, true = [], []
    for _ in range(images):
        boxes, labels = torch.rand(8, 4) * torch.tensor([400, 400, 150, 150]) + 10, torch.randint(classes, (8,))
        guesses = torch.where(torch.rand(96) < 0.5, labels.repeat(12), torch.randint(classes, (96,)))
        found.append(
            {"boxes": boxes.repeat(12, 1) + 8 * torch.rand(96, 4), "labels": guesses, "scores": torch.rand(96)}
        )
        true.append({"boxes": boxes, "labels": labels})
    return found, true
