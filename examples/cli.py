"""The quickstart's model under LightningCLI, with the callback set from YAML.

python examples/cli.py fit --config examples/cli.yaml
"""

import lightning as L
import torch
from lightning.pytorch.cli import LightningCLI
from quickstart import DigitClassifier
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset, random_split


class Digits(L.LightningDataModule):
    def __init__(self, batch_size: int = 64) -> None:
        super().__init__()
        self.batch_size = batch_size

    def setup(self, stage: str) -> None:
        pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
        self.train_set, self.val_set = random_split(TensorDataset(pixels.float() / 16, digits), [0.8, 0.2])

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.train_set, self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.val_set, self.batch_size)


if __name__ == "__main__":
    LightningCLI(DigitClassifier, Digits)
