name: stored
output: gs://bucket/run
convert: {kind: rsna, source: "gs://bucket/rsna", folds: 2, shard-mb: 50}
train: {model: cnn, epochs: 1, window: "-600/1500", balance: true, augment: false}
exams: {epochs: 1}
predict: {split: validation}
cloud:
  project: my-project
  region: us-central1
  service_account: runner@my-project.iam.gserviceaccount.com
  image: registry.example/scanshard@sha256:0000000000000000000000000000000000000000000000000000000000000000
  dataflow_image: registry.example/scanshard@sha256:0000000000000000000000000000000000000000000000000000000000000000
