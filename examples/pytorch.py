"""Trains a small PyTorch classifier on a dataset: `python examples/pytorch.py DATASET`."""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader

import scanshard

SIZE, EPOCHS = 32, 15


def main(dataset: str) -> None:
    torch.manual_seed(0)
    training, validation = (scanshard.read(dataset, split, size=SIZE) for split in ("train", "validation"))
    model = nn.Sequential(
        nn.Conv2d(training[0]["image"].shape[-1], 16, 3),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2),
        nn.ReLU(),
        nn.AdaptiveMaxPool2d(1),
        nn.Flatten(),
        nn.Linear(32, len(training.classes)),
    )
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)

    def logits(batch: dict) -> torch.Tensor:
        return model(batch["image"].permute(0, 3, 1, 2))  # Scanshard has the channels last

    loader = DataLoader(training, batch_size=8, shuffle=True, num_workers=2, persistent_workers=True)
    for _ in range(EPOCHS):
        for batch in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(logits(batch), batch["label"].long()).backward()
            optimizer.step()

    with torch.no_grad():
        right = sum((logits(batch).argmax(1) == batch["label"]).sum() for batch in DataLoader(validation, 32))
    print(f"Validation accuracy: {right / len(validation):.3f}")


if __name__ == "__main__":
    main(sys.argv[1])
