# Run with: scanshard run init-hubmap.yaml
# Each option is a flag of `scanshard convert`, `train` or `predict`; see their --help.
name: hubmap
output: "runs/hubmap"  # gets dataset/, model/ and predictions/
convert:
  kind: hubmap
  source: "sources/hubmap"
  encoding: packed  # packed is lossless, and jpeg is lossy and far smaller
  tile: 256
  overlap: 32
  downscale: 4  # 1 keeps full resolution
  validation: 0.2  # held out by patient, donor or group
train:
  model: unet
  epochs: 25
predict:
  split: validation  # one of train, validation, test and all
