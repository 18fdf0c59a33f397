# The HuBMAP reference U-Net, on tiles of tissue.
# Run:      scanshard run examples/hubmap.yaml
# Data:     examples/data/hubmap is the competition's folder, as downloaded.
# Hardware: 8 TPU cores.
# Expect:   not yet run on the full data. docs/performance.md has its Dice on five small fields.
name: hubmap
convert: {kind: hubmap, source: data/hubmap, tile: 512, overlap: 64, downscale: 2}
train: {model: unet, batch_size: 128, learning_rate: 0.001, epochs: 30, keep: best}
predict: {flips: true}
