# RSNA as its winner did it: a slice between its neighbours in one window, and then a GRU with attention over the exam.
# A transformer stands in for their SE-ResNeXt, and their crop to the lungs is left out.
# Run:      scanshard run examples/rsna-winners.yaml
# Data:     examples/data/rsna is the competition's folder, as downloaded.
# Hardware: 8 TPU cores.
# Measured: no score. It has run only on a few synthetic exams, with a small transformer of random weights.
name: rsna-winners
convert: {kind: rsna, source: data/rsna, neighbors: 1, encoding: packed}
train:
  model: hf://facebook/dinov2-small
  size: 518
  window: pe
  by: study
  freeze: false
  epochs: 1
  balance: true
  weight_decay: 0.05
  ema: 0.999
