# Run with: scanshard run init-photos.yaml
# Each option is a flag of `scanshard convert`, `train` or `predict`; see their --help.
name: photos
output: "runs/photos"  # gets dataset/, model/ and predictions/
convert:
  kind: images
  source: "sources/photos"
  task: class  # one of class, multilabel, regression and mask
  validation: 0.2  # held out by patient, donor or group
train:
  model: cnn  # or a pretrained backbone, such as efficientnet
  size: 64
  epochs: 30
predict:
  split: validation  # one of train, validation, test and all
