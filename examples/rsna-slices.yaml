# The RSNA reference: slices at half positives, and the custom distributed loop.
# Run:      scanshard run examples/rsna-slices.yaml
# Data:     examples/data/rsna is the competition's folder, as downloaded.
# Hardware: 8 TPU cores.
# Expect:   not yet run on the full data. Probabilities are corrected back to the true prevalence.
name: rsna-slices
convert: {kind: rsna, source: data/rsna, negatives_per_positive: 1}
train: {model: rsna-cnn, window: pe, batch_size: 1024, epochs: 10, loop: custom, steps_per_execution: 16, profile: true}
