"""The `cloud:` and `register:` sections of a config."""

from dataclasses import MISSING, dataclass
from typing import Annotated, Literal

from annotated_types import Ge, Gt, Le
from pydantic import FiniteFloat

from scanshard.support.config.options.declaration import Topic, options_of

Target = Literal["vertex", "kubeflow"]

_project = options_of(Topic.PROJECT, is_flag=False)
_kubeflow = options_of(Topic.KUBEFLOW, is_flag=False)
_images = options_of(Topic.IMAGES, is_flag=False)
_machines = options_of(Topic.MACHINES, is_flag=False)
_registry = options_of(Topic.REGISTRY, is_flag=False)
_network = options_of(Topic.NETWORK, is_flag=False)


@dataclass(frozen=True, kw_only=True)
class CloudOptions:
    """Where a pipeline runs, and the limits on what it may cost."""

    project: str | None = _project("The id of the Google Cloud project.")
    region: str | None = _project("The region, such as us-central1.")
    service_account: str | None = _project("The account that the steps and jobs run as.")
    notify: tuple[str, ...] = _project(
        "Who is told: an https address gets a chat message when a run fails, and on Vertex AI an email address gets "
        "the outcome of every run.",
        (),
    )
    tensorboard: str | None = _project(
        "A Vertex AI TensorBoard that gets each training job's curves, as `projects/N/locations/REGION/tensorboards/N`."
    )
    experiment: str | None = _project("The experiment that the run joins. It is made if it does not exist.")
    host: str | None = _kubeflow(
        "The address of Kubeflow Pipelines. With it, `submit` goes there and not to Vertex AI."
    )
    namespace: str | None = _kubeflow("Your profile's namespace, where Kubeflow has several users.")
    kubernetes_account: str | None = _kubeflow("The Kubernetes service account of the pods.  [default: Kubeflow's own]")
    volumes: dict[str, str] = _kubeflow(
        "Persistent volume claims and where each is mounted, as in `{scans: /data}`. Paths may then lie in those.", dict
    )
    image: str | None = _images("Runs the pipeline's steps, and training on a CPU.")
    tpu_image: str | None = _images("Runs JAX on a TPU.")
    tpu_tensorflow_image: str | None = _images(
        "Runs TensorFlow on a TPU. Without it, `tpu_image` serves either backend."
    )
    gpu_image: str | None = _images("Runs TensorFlow on a GPU.")
    dataflow_image: str | None = _images(
        "Runs Dataflow's workers. Without it, data is converted and verified inside the step."
    )
    serving_image: str | None = _images("Serves the model that `register` uploads.")
    dataflow_above_gb: Annotated[float, Ge(0)] = _machines(
        "Use Dataflow only above this many gigabytes. Less is done before Dataflow has started.", 20.0
    )
    accelerator: str = _machines(
        "A GPU (t4, l4, l4-4, a100, a100-8, h100-8), a TPU by its cores (v2-8, v3-8 and their pods), "
        "or a TPU by its chips (v5e-N, v6e-N, 7x-N).",
        "cpu",
    )
    embed_accelerator: str | None = _machines("The accelerator that embeds.  [default: `accelerator`]")
    predict_accelerator: str | None = _machines(
        "The accelerator that predicts.  [default: `accelerator`, or one host of it if it has several]"
    )
    max_chips: Annotated[int, Gt(0)] | None = _machines(
        "The most GPUs or TPU chips that folds and trials use side by side.  [default: 64, or one job's]"
    )
    spot: bool = _machines("Use preemptible machines. TPUs of several hosts cannot.", False)
    flex_start: bool = _machines(
        "Wait up to a day for a scarce accelerator. Vertex AI documents this for the L4, A100 and H100.", False
    )
    timeout_hours: Annotated[float, Gt(0), Le(168)] = _machines(
        "The longest that a job, a Dataflow job or one try of a step may run.", 24.0
    )
    max_workers: Annotated[int, Gt(0), Le(2000)] = _machines("The most workers of a Dataflow job.", 50)
    worker_machine: str | None = _machines("The machine type of Dataflow's workers.  [default: Dataflow's, of 3.75 GB]")
    step_cpus: Annotated[int, Gt(0), Le(96)] = _machines(
        "The CPUs of the steps that convert, verify, train a head on embeddings and write results.", 4
    )
    step_memory_gb: Annotated[int, Gt(0), Le(624)] = _machines("The memory of those steps.", 16)
    network: str | None = _network(
        "Dataflow's network. Vertex AI's steps and jobs also join it if it is peered and is given as "
        "`projects/NUMBER/global/networks/NAME`."
    )
    subnetwork: str | None = _network(
        "Dataflow's subnetwork, by name, or as `projects/ID/regions/REGION/subnetworks/NAME` in a Shared VPC."
    )
    private_ips: bool | None = _network(
        "Give Dataflow's workers no public address. The subnetwork then needs Private Google Access.  "
        "[default: on with a subnetwork]"
    )
    encryption_key: str | None = _network(
        "A Cloud KMS key of the same region, for the pipeline, its jobs and Dataflow. "
        "Set the bucket's default key yourself."
    )
    billing_project: str | None = _project("The project that pays to read a requester-pays bucket.")
    env: dict[str, str] = _project('Variables for every step and job, as in `{SCANSHARD_VERBOSE: "1"}`.', dict)
    disk_gb: Annotated[int, Gt(0)] = _machines("The disk of a job.", 200)
    labels: dict[str, str] = _project("Labels for billing.", dict)
    api_endpoint: str | None = _network("A private endpoint of Vertex AI, for Private Service Connect.")


@dataclass(frozen=True, kw_only=True)
class RegisterOptions:
    """When a model goes to Vertex AI's Model Registry, and under which name."""

    name: str = _registry("The model's id. Each upload is a new version of it.", MISSING)
    min: dict[str, FiniteFloat] = _registry(
        "The worst that each score may be, as in `{auc: 0.9}`. For an error, such as `mae`, that is the most.", dict
    )
    folder: str | None = _registry(
        "The gs:// folder that gets each version's package.  [default: `registry/` in the output]", path="folder"
    )
    root: str | None = _registry("A gs:// folder whose files an instance may name by their path.", path="folder")
