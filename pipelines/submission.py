"""`submit`: start the pipeline on Vertex AI."""

import json
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote, urlsplit

import yaml

from scanshard.pipelines.billing import describe_limits
from scanshard.pipelines.cloud_checks import check_cloud_config, check_storage
from scanshard.pipelines.compilation import compiled
from scanshard.pipelines.definition import ERRORS, outcome_of, pipeline_name
from scanshard.pipelines.jobs import peered_network
from scanshard.pipelines.launching import NEEDS_EXTRA
from scanshard.pipelines.staging import staged
from scanshard.pipelines.tpu_fit import can_check, check_fit
from scanshard.support import storage
from scanshard.support.config.cloud import CloudOptions
from scanshard.support.config.file import read_config
from scanshard.support.displayed import Result
from scanshard.support.errors import ScanshardError, one_line
from scanshard.support.host import process_settings
from scanshard.support.messages import log

POLL_SECONDS = 20.0
_ENDINGS = ("PIPELINE_STATE_SUCCEEDED", "PIPELINE_STATE_FAILED", "PIPELINE_STATE_CANCELLED")


@process_settings()
def submit(config: storage.AnyPath, *, wait: bool = False, dry_run: bool = False) -> dict[str, Any]:
    """Check the config and its files, copy its transformers to the bucket, and start the pipeline.

    Returns the request as plain data. `wait` follows the run, and raises unless it succeeds.
    `dry_run` only builds the request, with no network.
    """
    written = read_config(config)
    checked = staged(written, dry_run=True)
    cloud = check_cloud_config(checked)
    _endpoint(cloud)  # so that a wrong one is refused before anything is copied
    if not dry_run:
        check_storage(written)
        checked = staged(written)
    spec = yaml.safe_load(compiled(checked, cloud))
    try:
        # The plain client: the SDK's PipelineJob would create a mistyped bucket, and edit its permissions.
        from google.cloud import aiplatform_v1 as vertex
    except ImportError as error:
        raise ScanshardError(NEEDS_EXTRA) from error
    job: dict[str, Any] = {
        "displayName": pipeline_name(checked),
        "pipelineSpec": spec,
        "labels": cloud.labels,
        "serviceAccount": cloud.service_account,
        "runtimeConfig": {
            "gcsOutputDirectory": storage.join(checked.output, ".pipeline"),
            "failurePolicy": "PIPELINE_FAILURE_POLICY_FAIL_FAST",
            "parameterValues": {"source": checked.source, "output": checked.output},
        },
    }
    job |= {"network": network} if (network := peered_network(cloud)) else {}
    job |= {"encryptionSpec": {"kmsKeyName": cloud.encryption_key}} if cloud.encryption_key else {}
    id = f"{pipeline_name(checked)}-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(2)}"
    request = {"parent": f"projects/{cloud.project}/locations/{cloud.region}", "pipelineJobId": id, "pipelineJob": job}
    message = vertex.CreatePipelineJobRequest.from_json(json.dumps(request))
    log.info("%s", describe_limits(checked, cloud))
    if dry_run:
        return Result(request, f"The request for the run {id}. Nothing was sent.")

    if can_check(checked):
        log.info("%s", check_fit(checked))
    errors = storage.join(checked.output, ERRORS)
    storage.delete_folder(errors)  # an earlier run's
    link = f"https://console.cloud.google.com/vertex-ai/locations/{cloud.region}/pipelines/runs/{id}?project={cloud.project}"
    with _explained(cloud):
        client = _client(vertex, cloud)
        name = client.create_pipeline_job(message, timeout=120).name
    log.info("Submitted. Follow or cancel it at %s", link)
    if wait:
        with _explained(cloud):
            _follow(client, name, link, cloud, errors)
        log.info("Finished. %s", outcome_of(checked))
    return Result(request, f"The run {id} is at {link}")


def _endpoint(cloud: CloudOptions) -> tuple[str, bool]:
    """The API's address, and whether that is on this machine."""
    endpoint = cloud.api_endpoint or f"{cloud.region}-aiplatform.googleapis.com"
    address = urlsplit(endpoint if "://" in endpoint else f"https://{endpoint}")
    is_local = address.hostname in ("127.0.0.1", "localhost")
    if not is_local and not (address.scheme == "https" and str(address.hostname).endswith(".googleapis.com")):
        raise ScanshardError(
            f"cloud.api_endpoint is {endpoint}. Credentials go only to https hosts under googleapis.com."
        )
    return endpoint, is_local


def _client(vertex: Any, cloud: CloudOptions) -> Any:
    from google.auth.credentials import AnonymousCredentials

    endpoint, is_local = _endpoint(cloud)
    credentials = AnonymousCredentials() if is_local else None
    return vertex.PipelineServiceClient(
        credentials=credentials, transport="rest", client_options={"api_endpoint": endpoint}
    )


def _follow(client: Any, name: str, link: str, cloud: CloudOptions, errors: str) -> None:
    from google.api_core.retry import Retry

    states: dict[str, str] = {}
    while True:
        job = client.get_pipeline_job(name=name, retry=Retry(timeout=900), timeout=60)
        for task in job.job_detail.task_details:
            if states.get(task.task_name) != task.state.name:
                states[task.task_name] = task.state.name
                log.info("%s: %s", task.task_name, task.state.name.lower())
        if job.state.name in _ENDINGS:
            break
        time.sleep(POLL_SECONDS)
    if job.state.name != _ENDINGS[0]:
        ending = "failed" if job.state.name == _ENDINGS[1] else "was cancelled"
        raise ScanshardError("\n  ".join([f"The run {ending}.", *_causes(job, cloud, errors), f"The run is at {link}"]))


def _causes(job: Any, cloud: CloudOptions, errors: str) -> Iterator[str]:
    """What the steps themselves said, or else what Vertex AI says of them; and where their logs are."""
    failed = [task for task in job.job_detail.task_details if task.error.message or task.state.name == "FAILED"]
    own = {file.path: storage.read_bytes(storage.join(errors, file.path)) for file in storage.list_files(errors)}
    yield from (f"{name}: {message.decode(errors='replace')}" for name, message in own.items())
    if not own:
        yield from [f"{task.task_name}: {task.error.message}" for task in failed] or [
            job.error.message or "No reason was given."
        ]
    for task in failed:
        for id in dict.fromkeys(re.findall(r"customJobs/(\d+)", type(task).to_json(task))):
            query = quote(f'resource.labels.job_id="{id}"')
            yield f"Logs of {task.task_name}: https://console.cloud.google.com/logs/query;query={query}?project={cloud.project}"


@contextmanager
def _explained(cloud: CloudOptions) -> Iterator[None]:
    import requests
    from google.api_core import exceptions
    from google.auth.exceptions import GoogleAuthError

    try:
        yield
    except (GoogleAuthError, exceptions.Unauthorized) as error:
        raise ScanshardError(
            "Google Cloud credentials are missing or expired. Run `gcloud auth application-default login`."
        ) from error
    except (exceptions.GoogleAPIError, requests.RequestException) as error:
        remedy = "Check the project and the region, and try again."
        if "cloudkms" in str(error):
            remedy = "Give Vertex AI's service agent roles/cloudkms.cryptoKeyEncrypterDecrypter on the key."
        elif re.search("vpc.?service.?controls", str(error), re.IGNORECASE):
            remedy = "Submit from inside the service perimeter, or ask its owner for an ingress rule."
        elif isinstance(error, exceptions.Forbidden):
            remedy = (
                f"Enable aiplatform.googleapis.com in {cloud.project}, and get roles/aiplatform.user there and "
                f"roles/iam.serviceAccountUser on {cloud.service_account}."
            )
        elif isinstance(error, exceptions.TooManyRequests):
            remedy = f"Wait, or ask for more quota in {cloud.region} under IAM & Admin > Quotas."
        cause = str(getattr(error, "message", error))
        cause = cause.partition(": ")[2] if cause.startswith(("GET ", "POST ")) else cause
        raise ScanshardError(f"Vertex AI refused or did not answer ({one_line(Exception(cause))}). {remedy}") from error
