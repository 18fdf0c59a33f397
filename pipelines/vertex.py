"""Starts and follows runs on Vertex AI Pipelines.

It uses the plain clients, since the SDK's `PipelineJob` would create a mistyped bucket, and edit its permissions.
"""

import json
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from scanshard.pipelines import services
from scanshard.pipelines.jobs import peered_network
from scanshard.pipelines.services import Run
from scanshard.support import storage
from scanshard.support.config.cloud import CloudOptions
from scanshard.support.errors import ScanshardError
from scanshard.support.messages import log
from scanshard.support.vertex_api import CONSOLE, VertexApi

_ENDINGS = {
    "PIPELINE_STATE_SUCCEEDED": "",
    "PIPELINE_STATE_FAILED": "failed",
    "PIPELINE_STATE_CANCELLED": "was cancelled",
}
_TRIES_FOR_A_CONTEXT = 30


class Vertex:
    """A `Service`."""

    def __init__(self, cloud: CloudOptions) -> None:
        self._cloud, self._api, self._job = cloud, VertexApi(cloud), ""

    def request(self, run: Run) -> dict[str, Any]:
        cloud = self._cloud
        job: dict[str, Any] = {
            "displayName": run.name,
            "pipelineSpec": run.spec,
            "labels": cloud.labels,
            "serviceAccount": cloud.service_account,
            "runtimeConfig": {
                "gcsOutputDirectory": storage.join(run.output, ".pipeline"),
                # Failing fast schedules no further task, and an exit handler is one.
                "failurePolicy": f"PIPELINE_FAILURE_POLICY_FAIL_{'SLOW' if cloud.notify else 'FAST'}",
                "parameterValues": run.parameters,
            },
        }
        job |= {"network": network} if (network := peered_network(cloud)) else {}
        job |= {"encryptionSpec": {"kmsKeyName": cloud.encryption_key}} if cloud.encryption_key else {}
        if not run.cron:
            return {"parent": self._api.parent, "pipelineJobId": run.id, "pipelineJob": job}
        schedule = {
            "displayName": run.name,
            "cron": f"TZ={run.cron.zone} {run.cron.fields}" if run.cron.zone else run.cron.fields,
            "createPipelineJobRequest": {"parent": self._api.parent, "pipelineJob": job},
            "maxConcurrentRunCount": 1,
            "maxConcurrentActiveRunCount": 1,  # two would write to one output
        }
        return {"parent": self._api.parent, "schedule": schedule}

    def start(self, run: Run) -> str:
        cloud, message = self._cloud, self._api.types.CreatePipelineJobRequest.from_json(json.dumps(self.request(run)))
        with self._api.explained():
            job = self._api.client("Pipeline").create_pipeline_job(message, timeout=120)
        self._job = job.name
        link = f"{CONSOLE}/vertex-ai/locations/{cloud.region}/pipelines/runs/{run.id}?project={cloud.project}"
        try:
            with self._api.explained():
                if cloud.experiment:
                    self._join(cloud.experiment, job)
        except ScanshardError as error:  # to fail now would invite a second run
            log.warning("The run has started, but is not in the experiment %s. %s", cloud.experiment, error)
        return link

    def schedule(self, run: Run) -> str:
        cloud, message = self._cloud, self._api.types.CreateScheduleRequest.from_json(json.dumps(self.request(run)))
        with self._api.explained():
            client = self._api.client("Schedule")
            listed = client.list_schedules(
                {"parent": self._api.parent, "filter": f'display_name="{run.name}"'}, timeout=60
            )
            earlier = [each.name for each in listed if each.display_name == run.name]
            made = client.create_schedule(message, timeout=120)
            for name in earlier:
                client.delete_schedule(name=name, timeout=60)
                log.info("The earlier schedule of %s is replaced.", run.name)
        if cloud.experiment:
            log.info("Vertex AI starts a schedule's runs itself, so they join no experiment.")
        number = made.name.rpartition("/")[2]
        return f"{CONSOLE}/vertex-ai/locations/{cloud.region}/pipelines/schedules/{number}?project={cloud.project}"

    def follow(self, run: Run, link: str) -> None:
        states: dict[str, str] = {}
        while True:
            with self._api.explained():
                job = self._fetch()
            for task in job.job_detail.task_details:
                if states.get(key := f"{task.task_id} {task.task_name}") != task.state.name:
                    states[key] = task.state.name
                    log.info("%s: %s", task.task_name, task.state.name.lower())
            if job.state.name in _ENDINGS:
                break
            time.sleep(services.POLL_SECONDS)
        if ending := _ENDINGS[job.state.name]:
            failed = [task for task in job.job_detail.task_details if task.error.message or task.state.name == "FAILED"]
            reasons = [f"{task.task_name}: {task.error.message}" for task in failed] or [job.error.message]
            run.fail(ending, list(filter(None, reasons)), [*self._logs(failed), f"The run is at {link}"])

    def _join(self, experiment: str, job: Any) -> None:
        """A run is in an experiment if its context is a child of the experiment's."""
        from google.api_core.exceptions import Conflict

        for _ in range(_TRIES_FOR_A_CONTEXT):
            if context := job.job_detail.pipeline_run_context.name:
                break
            time.sleep(services.POLL_SECONDS / 5)
            job = self._fetch()
        else:
            raise ScanshardError("Vertex AI has made no record of it yet. Add it in the console.")
        client, store = self._api.client("Metadata"), context.partition("/contexts/")[0]
        own = {"display_name": experiment, "schema_title": "system.Experiment", "schema_version": "0.0.1"}
        with suppress(Conflict):
            own_context = self._api.types.Context(**own, metadata={"experiment_deleted": False})
            client.create_context(parent=store, context=own_context, context_id=experiment, timeout=60)
        client.add_context_children(context=f"{store}/contexts/{experiment}", child_contexts=[context], timeout=60)

    def _fetch(self) -> Any:
        from google.api_core.retry import Retry

        return self._api.client("Pipeline").get_pipeline_job(name=self._job, retry=Retry(timeout=900), timeout=60)

    def _logs(self, tasks: list[Any]) -> Iterator[str]:
        for task in tasks:
            for id in dict.fromkeys(re.findall(r"customJobs/(\d+)", type(task).to_json(task))):
                query = quote(f'resource.labels.job_id="{id}"')
                yield f"Logs of {task.task_name}: {CONSOLE}/logs/query;query={query}?project={self._cloud.project}"
