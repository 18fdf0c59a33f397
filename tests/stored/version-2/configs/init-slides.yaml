# Run with: scanshard run init-slides.yaml
# Each option is a flag of `scanshard convert`, `train` or `predict`; see their --help.
name: slides
output: "runs/slides"  # gets dataset/, model/ and predictions/
convert:
  kind: images
  source: "sources/slides"
  labels: "sources/slides/labels.csv"  # a table with a column that names each file, and a column of labels
  label_column: "label"  # of: slide, label
  encoding: packed  # packed is lossless, and jpeg is lossy and far smaller
  validation: 0.2  # held out by patient, donor or group
train:
  model: cnn  # or a pretrained backbone, such as efficientnet
  size: 64
  epochs: 30
predict:
  split: validation  # one of train, validation, test and all
