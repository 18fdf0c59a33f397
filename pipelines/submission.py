"""`submit`: start the pipeline on Vertex AI."""

import json
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import yaml

from scanshard import storage
from scanshard.config.cloud import CloudOptions
from scanshard.config.file import read_config
from scanshard.pipelines.cloud_checks import check_storage
from scanshard.pipelines.compilation import NEEDS_EXTRA, compiled
from scanshard.pipelines.definition import pipeline_name
from scanshard.support.console import log
from scanshard.support.errors import ScanshardError, one_line
from scanshard.support.host import as_guest

POLL_SECONDS = 20.0
_ENDINGS = ("PIPELINE_STATE_SUCCEEDED", "PIPELINE_STATE_FAILED", "PIPELINE_STATE_CANCELLED")


@as_guest()
def submit(config: storage.AnyPath, *, wait: bool = False, dry_run: bool = False) -> dict[str, Any]:
    """Check the config and its files, then start the pipeline. Returns the request as plain data.

    `wait` follows the run, and raises unless it succeeds. `dry_run` only builds the request, with no network.
    """
    checked = read_config(config)
    spec, cloud = yaml.safe_load(compiled(checked)), checked.cloud
    assert cloud
    try:
        # The plain client: the SDK's PipelineJob would create a mistyped bucket, and edit its permissions.
        from google.cloud import aiplatform_v1 as vertex
    except ImportError as error:
        raise ScanshardError(NEEDS_EXTRA) from error
    job = {
        "displayName": pipeline_name(checked),
        "pipelineSpec": spec,
        "labels": cloud.labels,
        "serviceAccount": cloud.service_account,
        "runtimeConfig": {
            "gcsOutputDirectory": storage.join(checked.output, ".pipeline"),
            "failurePolicy": "PIPELINE_FAILURE_POLICY_FAIL_FAST",
        },
    }
    id = f"{pipeline_name(checked)}-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(2)}"
    request = {"parent": f"projects/{cloud.project}/locations/{cloud.region}", "pipelineJobId": id, "pipelineJob": job}
    message = vertex.CreatePipelineJobRequest.from_json(json.dumps(request))
    if dry_run:
        return request

    check_storage(checked)
    link = f"https://console.cloud.google.com/vertex-ai/locations/{cloud.region}/pipelines/runs/{id}?project={cloud.project}"
    with _explained(cloud):
        client = _client(vertex, cloud)
        name = client.create_pipeline_job(message, timeout=120).name
    log.info("Submitted. Follow or cancel it at %s", link)
    if wait:
        with _explained(cloud):
            _follow(client, name, link)
        log.info("Finished. The report is %s", storage.join(checked.output, "predictions", "report.html"))
    return request


def _client(vertex: Any, cloud: CloudOptions) -> Any:
    from google.auth.credentials import AnonymousCredentials

    endpoint = cloud.api_endpoint or f"{cloud.region}-aiplatform.googleapis.com"
    address = urlsplit(endpoint if "://" in endpoint else f"https://{endpoint}")
    is_local = address.hostname in ("127.0.0.1", "localhost")
    if not is_local and not (address.scheme == "https" and str(address.hostname).endswith(".googleapis.com")):
        raise ScanshardError(
            f"cloud.api_endpoint is {endpoint}. Credentials go only to https hosts under googleapis.com."
        )
    credentials = AnonymousCredentials() if is_local else None
    return vertex.PipelineServiceClient(
        credentials=credentials, transport="rest", client_options={"api_endpoint": endpoint}
    )


def _follow(client: Any, name: str, link: str) -> None:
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
        causes = [
            f"{task.task_name}: {task.error.message}" for task in job.job_detail.task_details if task.error.message
        ]
        ending = "failed" if job.state.name == _ENDINGS[1] else "was cancelled"
        raise ScanshardError(
            f"The run {ending} ({'; '.join(causes) or job.error.message or 'no reason given'}). Its logs are at {link}"
        )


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
        if isinstance(error, exceptions.Forbidden):
            remedy = (
                f"Enable aiplatform.googleapis.com in {cloud.project}, and get roles/aiplatform.user there and "
                f"roles/iam.serviceAccountUser on {cloud.service_account}."
            )
        elif isinstance(error, exceptions.TooManyRequests):
            remedy = f"Wait, or ask for more quota in {cloud.region} under IAM & Admin > Quotas."
        cause = str(getattr(error, "message", error))
        cause = cause.partition(": ")[2] if cause.startswith(("GET ", "POST ")) else cause
        raise ScanshardError(f"Vertex AI refused or did not answer ({one_line(Exception(cause))}). {remedy}") from error
