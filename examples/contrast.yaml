# Tells CT slices with contrast from those without.
# Run:      scanshard run examples/contrast.yaml
# Data:     examples/scans holds DICOM files and a labels.csv with the columns `file` and `contrast`.
# Hardware: a laptop's CPU; about a minute for 100 slices.
# Expect:   validation AUC near 0.9 on Kaggle's kmader/siim-medical-images (docs/performance.md).
name: contrast
output: runs/contrast
convert: {kind: dicom, source: scans, labels: scans/labels.csv, label_column: contrast, validation: 0.3}
train: {model: cnn, size: 128, epochs: 40}
predict: {split: validation}
