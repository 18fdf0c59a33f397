# Run with: scanshard run init-glands.yaml
# Each option is a flag of `scanshard convert`, `train` or `predict`; see their --help.
name: glands
output: "runs/glands"  # gets dataset/, model/ and predictions/
convert:
  kind: images
  source: "sources/glands"
  task: mask  # one of class, multilabel, regression and mask
  encoding: packed  # packed is lossless, and jpeg is lossy and far smaller
  validation: 0.2  # held out by patient, donor or group
train:
  model: unet
  size: 256  # side of the input
  batch_size: 4
  epochs: 100
predict:
  split: validation  # one of train, validation, test and all
