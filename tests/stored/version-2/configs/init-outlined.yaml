# Run with: scanshard run init-outlined.yaml
# Each option is a flag of `scanshard convert`, `train` or `predict`; see their --help.
name: outlined
output: "runs/outlined"  # gets dataset/, model/ and predictions/
convert:
  kind: slides
  source: "sources/outlined"
  task: mask  # one of class, multilabel, regression and mask
  mpp: 0.5  # microns a pixel
  tile: 64
  overlap: 32
  # classes: Tumor,Stroma  # picks and merges; `scanshard inspect` lists them
  encoding: packed  # lossless
  validation: 0.2  # held out by patient, donor or group
train:
  model: unet  # or a pretrained backbone
  epochs: 100
predict:
  split: validation  # one of train, validation, test and all
