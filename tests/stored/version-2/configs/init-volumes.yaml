# Run with: scanshard run init-volumes.yaml
# Each option is a flag of `scanshard convert`, `train` or `predict`; see their --help.
name: volumes
output: "runs/volumes"  # gets dataset/, model/ and predictions/
convert:
  kind: volumes
  source: "sources/volumes"
  task: mask  # one of class, multilabel, regression and mask
  encoding: packed  # lossless, and smaller than raw
  # classes: liver,tumour=lesion*  # picks and merges structures; `scanshard inspect` lists them
  # spacing: 1.5  # in millimetres; by default the median of the training cases
  validation: 0.2  # held out by patient, donor or group
train:
  model: unet3d  # its patch, depth and normalisation come from the data
  epochs: 10
predict:
  split: validation  # one of train, validation, test and all
