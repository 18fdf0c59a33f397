# Run with: scanshard run init-tfrecords.yaml
# Each option is a flag of `scanshard convert`, `train` or `predict`; see their --help.
name: tfrecords
output: "runs/tfrecords"  # gets dataset/, model/ and predictions/
convert:
  kind: tfrecords
  source: "sources/tfrecords"
  validation: 0.2  # held out by patient, donor or group
train:
  epochs: 10
predict:
  split: validation  # one of train, validation, test and all
