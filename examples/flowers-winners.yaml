# Petals to the Metal: a fine-tuned transformer with the usual recipe, averaged over mirrored photos.
# Run:      scanshard run examples/flowers-winners.yaml
# Data:     examples/data/flowers is the competition's folder, as downloaded.
# Hardware: a GPU or 8 TPU cores.
# Measured: never on the full data. docs/performance.md has its macro F1 on 500 photos, at size 126 on a CPU.
name: flowers-winners
convert: {kind: tfrecords, source: data/flowers/tfrecords-jpeg-331x331}
train:
  model: hf://facebook/dinov2-small
  size: 336
  epochs: 10
  weight_decay: 0.05
  warm_up: 0.1
  label_smoothing: 0.1
  mixup: 0.2
  ema: 0.999
predict: {flips: true}
