# RSNA in two stages: a slice with its neighbours, then a GRU over each exam.
# Run:      scanshard run examples/rsna-exams.yaml
# Data:     examples/data/rsna is the competition's folder, as downloaded.
# Hardware: 8 TPU cores.
# Expect:   not yet run on the full data. The report shows the loss beside the constant baseline.
name: rsna-exams
convert: {kind: rsna, source: data/rsna, neighbors: 1, size: 384}
train: {model: efficientnetb0, weights: imagenet, window: pe, epochs: 3, balance: true}
exams: {epochs: 15, length: 192}
