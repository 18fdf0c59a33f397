"""Runs a compiled pipeline on this machine, in the place of Vertex AI."""

import json
import os
import subprocess
import sys

from typer.testing import CliRunner

from scanshard.cli.commands import app


def constants(task):
    return {
        name: each["runtimeValue"]["constant"]
        for name, each in task["inputs"].get("parameters", {}).items()
        if "runtimeValue" in each
    }


def in_order(spec):
    tasks, done = spec["root"]["dag"]["tasks"], []
    while len(done) < len(tasks):
        done.append(
            next(name for name in tasks if name not in done and set(tasks[name].get("dependentTasks", ())) <= set(done))
        )
    return {name: tasks[name] for name in done}


def play_vertex(spec, scratch):
    """Each job's command goes to the real command line, and each step's to kfp's executor.

    Returns the artifacts of the last step.
    """
    outputs = {}
    for name, task in in_order(spec).items():
        values = constants(task)
        if "worker_pool_specs" in values:
            container = values["worker_pool_specs"][0]["container_spec"]
            assert container["command"] == ["scanshard"]
            assert CliRunner().invoke(app, container["args"], catch_exceptions=False).exit_code == 0
            outputs[name] = {"parameterValues": {"gcp_resources": "{}"}}
            continue
        for key, each in task["inputs"]["parameters"].items():
            if source := each.get("taskOutputParameter"):
                values[key] = outputs[source["producerTask"]]["parameterValues"][source["outputParameterKey"]]
        if "folds" in values:  # a list of other steps' outputs arrives as placeholders
            values["folds"] = [values[each.split("'")[1]] for each in values["folds"]]
        values = {key: value for key, value in values.items() if not key.startswith("pipelinechannel")}
        sources = {key: each["taskOutputArtifact"] for key, each in task["inputs"].get("artifacts", {}).items()}
        component = spec["components"][task["componentRef"]["name"]]
        made = {
            key: {"artifacts": [{"name": key, "type": each["artifactType"], "uri": str(scratch / name / key)}]}
            for key, each in component["outputDefinitions"]["artifacts"].items()
        }
        given = {
            key: outputs[source["producerTask"]]["artifacts"][source["outputArtifactKey"]]
            for key, source in sources.items()
        }
        request = {
            "inputs": {"parameterValues": values, "artifacts": given},
            "outputs": {
                "artifacts": made,
                "parameters": {"Output": {"outputFile": str(scratch / f"{name}.out")}},
                "outputFile": str(scratch / f"{name}.json"),
            },
        }
        container = spec["deploymentSpec"]["executors"][component["executorLabel"]]["container"]
        command = [
            *container["command"],
            *(json.dumps(request) if each == "{{$}}" else each for each in container["args"]),
        ]
        done = subprocess.run(
            command,
            env=os.environ | {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        outputs[name] = json.loads((scratch / f"{name}.json").read_text())
        for key, each in outputs[name]["artifacts"].items():
            each["artifacts"][0]["type"] = made[key]["artifacts"][0]["type"]
    return {key: each["artifacts"][0] for key, each in outputs["evaluate"]["artifacts"].items()}
