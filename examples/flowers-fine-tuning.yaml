# Petals to the Metal: all of Xception, with the rate ramped up and decayed.
# Run:      scanshard run examples/flowers-fine-tuning.yaml
# Data:     examples/data/flowers is the competition's folder, as downloaded.
# Hardware: 8 TPU cores.
# Expect:   not yet run on the full data.
name: flowers-fine-tuning
convert: {kind: tfrecords, source: data/flowers/tfrecords-jpeg-331x331}
train: {model: xception, weights: imagenet, schedule: ramp, epochs: 12, loop: custom, steps_per_execution: 33}
predict: {flips: true}
