"""What a competent PyTorch user writes: `python benchmarks/pytorch.py NAME ARGUMENT ...`.

It runs in an environment of its own, without Scanshard, and on a GPU if there is one.
"""

import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def _photos(folder: str, *changes: object) -> object:
    from torchvision import datasets, transforms

    return datasets.ImageFolder(
        folder, transforms.Compose([*changes, transforms.ToTensor(), transforms.Normalize(*IMAGENET)])
    )


def embed(photos: str, out: str) -> None:
    from torchvision.transforms import Resize
    from transformers import AutoModel

    model = AutoModel.from_pretrained("facebook/dinov2-small").eval().to(DEVICE)
    with torch.inference_mode():
        batches = DataLoader(_photos(photos, Resize((224, 224))), 16, num_workers=2)
        np.save(out, torch.cat([model(images.to(DEVICE)).pooler_output.cpu() for images, _ in batches]).numpy())


def train(photos: str, out: str) -> None:
    import timm
    from torchvision.transforms import RandomHorizontalFlip, RandomResizedCrop, Resize

    varied, plain = _photos(photos, RandomResizedCrop(224), RandomHorizontalFlip()), _photos(photos, Resize((224, 224)))
    order = np.random.default_rng(0).permutation(len(plain))
    held_out, learnt = np.split(order, [len(order) // 5])
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=len(plain.classes)).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-4)
    for _ in range(3):
        model.train()
        for images, labels in DataLoader(Subset(varied, learnt), 16, shuffle=True, num_workers=2):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images.to(DEVICE)), labels.to(DEVICE)).backward()
            optimizer.step()
        model.eval()
        with torch.inference_mode():
            batches = DataLoader(Subset(plain, held_out), 16, num_workers=2)
            print(sum((model(images.to(DEVICE)).argmax(1).cpu() == labels).sum() for images, labels in batches))
        torch.save(model.state_dict(), out)


class UNet(nn.Module):
    """Scanshard's `unet3d` for a CPU and for cubic voxels, layer for layer."""

    def __init__(self, levels: int, classes: int, width: int = 12) -> None:
        super().__init__()
        widths = [width << level for level in range(levels)]
        steps = list(zip([1, *widths], widths, strict=False))
        self.down = nn.ModuleList(nn.Sequential(self.block(*step), self.block(step[1], step[1])) for step in steps)
        self.narrow = nn.ModuleList(nn.Conv3d(wide, narrow, 1) for narrow, wide in steps[1:])
        self.up = nn.ModuleList(self.block(own, own) for own in widths[:-1])
        self.head = nn.Conv3d(width, classes, 1)

    @staticmethod
    def block(given: int, made: int) -> nn.Module:
        return nn.Sequential(nn.Conv3d(given, made, 3, padding=1, bias=False), nn.GroupNorm(4, made), nn.ReLU(True))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = []
        for block in self.down:
            skips.append(x := block(nn.functional.max_pool3d(x, 2) if skips else x))
        for narrow, block, skip in reversed(list(zip(self.narrow, self.up, skips, strict=False))):
            x = block(nn.functional.interpolate(narrow(x), scale_factor=2) + skip)
        return self.head(x)


def volume_model(patch: str, volume: str, levels: str, weights: str) -> None:
    """Prints the seconds of a training step and of a volume's windows, through nnU-Net's trainer and predictor."""
    from types import SimpleNamespace as Parts

    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
    from nnunetv2.training.loss.compound_losses import DC_and_CE_loss
    from nnunetv2.training.loss.dice import MemoryEfficientSoftDiceLoss
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    sides, network = [int(side) for side in patch.split(",")], UNet(int(levels), 3).to(DEVICE)
    assert sum(each.numel() for each in network.parameters()) == int(weights), "the networks differ"
    dice = {"batch_dice": False, "smooth": 1e-5, "do_bg": False, "ddp": False}
    trainer = Parts(
        device=DEVICE,
        network=network,
        optimizer=torch.optim.SGD(network.parameters(), 1e-2, 0.99, weight_decay=3e-5, nesterov=True),
        loss=DC_and_CE_loss(dice, {}, dice_class=MemoryEfficientSoftDiceLoss),
        grad_scaler=torch.GradScaler("cuda") if DEVICE.type == "cuda" else None,
    )
    batch, steps = {"data": torch.randn(2, 1, *sides), "target": torch.randint(3, (2, 1, *sides))}, []
    for _ in range(20):  # its patches are ready, so it is spared the cutting and augmenting that Scanshard's step has
        started = time.perf_counter()
        nnUNetTrainer.train_step(trainer, batch)
        steps.append(time.perf_counter() - started)

    predictor = nnUNetPredictor(use_mirroring=False, device=DEVICE, allow_tqdm=False)
    predictor.network, predictor.configuration_manager = network, Parts(patch_size=sides)
    predictor.label_manager = Parts(num_segmentation_heads=3)
    scan, started = torch.randn(1, *map(int, volume.split(","))), time.perf_counter()
    predictor.predict_sliding_window_return_logits(scan).argmax(0)
    print(np.mean(steps[2:]), time.perf_counter() - started)


if __name__ == "__main__":
    sys.path.remove(str(Path(__file__).parent))  # its neighbours must not stand in for libraries
    {"embed": embed, "train": train, "volume-model": volume_model}[sys.argv[1]](*sys.argv[2:])
