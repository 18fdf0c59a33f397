# All of RSNA on Vertex AI: Dataflow converts, and eight v5e chips train. docs/reference.md has the keys.
# Run:      scanshard submit examples/rsna-vertex.yaml --wait
# Data:     gs://my-bucket/rsna is the competition's folder, as downloaded. Put in your own names and digests.
# Hardware: up to 100 Dataflow workers, and a v5e-8.
# Expect:   never run on the real service. --dry-run states the most that it can bill.
name: rsna-vertex
output: gs://my-bucket/runs/rsna
convert: {kind: rsna, source: gs://my-bucket/rsna, neighbors: 1, size: 384}
train: {model: efficientnetb0, window: pe, epochs: 3, balance: true, backend: jax}
cloud:
  project: my-project
  region: us-central1
  service_account: runner@my-project.iam.gserviceaccount.com
  image: REGISTRY/scanshard@sha256:DIGEST
  dataflow_image: REGISTRY/scanshard-dataflow@sha256:DIGEST
  tpu_image: REGISTRY/scanshard-tpu@sha256:DIGEST
  accelerator: v5e-8
  max_workers: 100
  timeout_hours: 12
  step_cpus: 8
  step_memory_gb: 32  # the convert step plans 1.8 million slices
