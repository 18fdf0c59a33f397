# Run with: scanshard run init-scans.yaml
# Each option is a flag of `scanshard convert`, `train` or `predict`; see their --help.
name: scans
output: "runs/scans"  # gets dataset/, model/ and predictions/
convert:
  kind: dicom
  source: "sources/scans"
  labels: "sources/scans/labels.csv"  # a table with a column that names each file, and a column of labels
  label_column: "label"  # of: file, label
  encoding: packed  # lossless, and smaller than raw
  # where: Modality=MR,SeriesDescription~t2  # keeps only these series
  validation: 0.2  # held out by patient, donor or group
train:
  model: cnn
  size: 128  # side of the input
  epochs: 40
  # window: lung,soft-tissue  # for CT
predict:
  split: validation  # one of train, validation, test and all
