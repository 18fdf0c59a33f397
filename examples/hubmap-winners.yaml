# HuBMAP as its winner did it: tiles of 1,024 reduced to 320 on a shifted grid, four folds by donor, and flips.
# A transformer stands in for their SE-ResNeXt, and their pseudo-labels are left out.
# Run:      scanshard run examples/hubmap-winners.yaml
# Data:     examples/data/hubmap is the competition's folder, as downloaded.
# Hardware: a GPU or 8 TPU cores.
# Measured: never on the full data. docs/performance.md has its Dice on five small fields, on a CPU.
name: hubmap-winners
convert: {kind: hubmap, source: data/hubmap, tile: 512, overlap: 256, downscale: 2, folds: 4}
train: {model: hf://facebook/dinov2-small, size: 320, epochs: 20, weight_decay: 0.05, ema: 0.999}
predict: {flips: true}
