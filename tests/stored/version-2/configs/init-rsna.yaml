# Run with: scanshard run init-rsna.yaml
# Each option is a flag of `scanshard convert`, `train` or `predict`; see their --help.
name: rsna
output: "runs/rsna"  # gets dataset/, model/ and predictions/
convert:
  kind: rsna
  source: "sources/rsna"
  encoding: packed  # lossless, and smaller than raw
  # neighbors: 1  # adjacent slices as channels
  validation: 0.2  # held out by patient, donor or group
train:
  model: cnn
  size: 256
  epochs: 5
  balance: true
predict:
  split: validation  # one of train, validation, test and all
