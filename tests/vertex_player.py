"""Runs a compiled pipeline in this process, in the place of Vertex AI."""

import json
import os
import re
from unittest import mock

from kfp.dsl.executor import Executor
from typer.testing import CliRunner

from scanshard.cli.commands import app

PLACEHOLDER = re.compile(r"\{\{\$\.inputs\.parameters\['([\w-]+)'\]\}\}")


def in_order(dag):
    tasks, done = dag["tasks"], []
    while len(done) < len(tasks):
        done.append(
            next(name for name in tasks if name not in done and set(tasks[name].get("dependentTasks", ())) <= set(done))
        )
    return {name: tasks[name] for name in done}


def filled(value, values):
    if isinstance(value, dict):
        return {key: filled(each, values) for key, each in value.items()}
    if isinstance(value, list):
        return [filled(each, values) for each in value]
    return PLACEHOLDER.sub(lambda found: values[found[1]], value) if isinstance(value, str) else value


class Player:
    """Each job's command goes to the real command line, and each step's source to kfp's executor.

    Without `scratch` nothing runs, and every job counts as needed. `steps` and `jobs` keep what each was given.
    """

    def __init__(self, spec, scratch=None, **parameters):
        self.spec, self.scratch, self.steps, self.jobs = spec, scratch, {}, []
        declared = spec["root"].get("inputDefinitions", {}).get("parameters", {})
        defaults = {name: each["defaultValue"] for name, each in declared.items()}
        self.outputs = self.play(spec["root"]["dag"], defaults | parameters)

    @property
    def shown(self):
        """The artifacts of the last step."""
        return {key: each["artifacts"][0] for key, each in self.outputs["evaluate"]["artifacts"].items()}

    def container_of(self, name):
        return self.spec["deploymentSpec"]["executors"][f"exec-{name}"]["container"]

    def play(self, dag, given):
        outputs = {}
        for name, task in in_order(dag).items():
            values, component = (
                self.values_of(task, given, outputs),
                self.spec["components"].get(task["componentRef"]["name"], {}),  # a stored pipeline omits Google's
            )
            if condition := task.get("triggerPolicy", {}).get("condition"):
                key, wanted = re.fullmatch(r"inputs\.parameter_values\['(.+)'\] == '(.+)'", condition).groups()
                if values[key] != wanted:
                    continue
            if "dag" in component:
                self.play(component["dag"], values)
            elif "worker_pool_specs" in values:
                self.run_job(values)
                outputs[name] = {"parameterValues": {"gcp_resources": "{}"}}
            else:
                self.steps[name] = {
                    key: value for key, value in values.items() if not key.startswith("pipelinechannel")
                }
                outputs[name] = self.run_step(name, task, component, outputs)
        return outputs

    def values_of(self, task, given, outputs):
        values = {}
        for key, each in task["inputs"].get("parameters", {}).items():
            if source := each.get("taskOutputParameter"):
                values[key] = outputs[source["producerTask"]]["parameterValues"][source["outputParameterKey"]]
            elif "componentInputParameter" in each:
                values[key] = given.get(each["componentInputParameter"])
            else:
                values[key] = each["runtimeValue"]["constant"]
        return filled(values, values)

    def run_job(self, values):
        self.jobs.append(values)
        container = values["worker_pool_specs"][0]["container_spec"]
        assert container["command"] == ["scanshard"]
        assert not self.scratch or CliRunner().invoke(app, container["args"], catch_exceptions=False).exit_code == 0

    def request_of(self, name, component, artifacts):
        made = {
            key: {"artifacts": [{"name": key, "type": each["artifactType"], "uri": str(self.scratch / name / key)}]}
            for key, each in component["outputDefinitions"].get("artifacts", {}).items()
        }
        return {
            "inputs": {"parameterValues": self.steps[name], "artifacts": artifacts},
            "outputs": {
                "artifacts": made,
                "parameters": {"Output": {"outputFile": str(self.scratch / f"{name}.out")}},
                "outputFile": str(self.scratch / f"{name}.json"),
            },
        }

    def run_step(self, name, task, component, outputs):
        if not self.scratch:
            return {"parameterValues": {"Output": "yes"}}
        sources = {key: each["taskOutputArtifact"] for key, each in task["inputs"].get("artifacts", {}).items()}
        given = {
            key: outputs[each["producerTask"]]["artifacts"][each["outputArtifactKey"]] for key, each in sources.items()
        }
        request, container, names = self.request_of(name, component, given), self.container_of(name), {}
        exec(container["command"][-1], names)
        with mock.patch.dict(os.environ, {each["name"]: each["value"] for each in container.get("env", ())}):
            Executor(request, names[container["args"][-1]]).execute()
        output = json.loads((self.scratch / f"{name}.json").read_text())
        for key, each in output.get("artifacts", {}).items():
            each["artifacts"][0]["type"] = request["outputs"]["artifacts"][key]["artifacts"][0]["type"]
        return output
