format_version: 1
name: stored
output: gs://bucket/run
convert:
  kind: dicom
  source: gs://bucket/scans
  labels: gs://bucket/labels.csv
  task: class
  label_column: finding
  id_column: file
  group_column: patient
  folds: 2
  seed: 3
  size: 224
  encoding: packed
  where: Modality=CT
  shard_mb: 50
  max_rejected: 0.1
embed: {model: resnet50, size: 224, window: lung, batch_size: 64}
train:
  model: efficientnetb0
  by: patient
  label_smoothing: 0.1
  balance: true
  size: 224
  window: lung
  weights: imagenet
  freeze: false
  encoder_rate: 0.0001
  epochs: 5
  learning_rate: 0.001
  schedule: cosine
  warm_up: 0.1
  seed: 1
  keep: best
  patience: 2
  weight_decay: 0.05
  mixup: 0.2
  ema: 0.999
  dropout: 0.1
  augment: true
  steps_per_execution: 8
  checkpoint_seconds: 120
  backend: jax
  precision: bfloat16
  batch_size: 64
predict: {split: validation, flips: true, by: patient, explain: true, threshold: 0.4, positive: "1"}
cloud:
  project: my-project
  region: us-central1
  service_account: runner@my-project.iam.gserviceaccount.com
  billing_project: my-billing
  env: {SCANSHARD_VERBOSE: "1"}
  labels: {team: imaging}
  image: registry.example/scanshard@sha256:0000000000000000000000000000000000000000000000000000000000000000
  tpu_image: registry.example/tpu@sha256:0000000000000000000000000000000000000000000000000000000000000000
  tpu_tensorflow_image: registry.example/tpu-tensorflow@sha256:0000000000000000000000000000000000000000000000000000000000000000
  gpu_image: registry.example/gpu@sha256:0000000000000000000000000000000000000000000000000000000000000000
  dataflow_image: registry.example/dataflow@sha256:0000000000000000000000000000000000000000000000000000000000000000
  dataflow_above_gb: 10
  accelerator: v5e-8
  spot: true
  timeout_hours: 6
  max_workers: 20
  step_cpus: 8
  step_memory_gb: 32
  disk_gb: 300
  network: projects/123456/global/networks/research
  subnetwork: imaging
  private_ips: true
  encryption_key: projects/my-project/locations/us-central1/keyRings/ring/cryptoKeys/key
