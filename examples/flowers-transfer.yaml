# Petals to the Metal: a new head on a frozen VGG16.
# Run:      scanshard run examples/flowers-transfer.yaml
# Data:     examples/data/flowers is the competition's folder, as downloaded.
# Hardware: a GPU or TPU.
# Expect:   not yet run on the full data.
name: flowers-transfer
convert: {kind: tfrecords, source: data/flowers/tfrecords-jpeg-192x192}
train: {model: vgg16, weights: imagenet, freeze: true, epochs: 12}
