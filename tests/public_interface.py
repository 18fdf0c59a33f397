"""Describes every flag and public name as plain data, to compare with a release's."""

import dataclasses
import inspect
import typing

import typer

import scanshard
from scanshard.cli.commands import app
from scanshard.support.config.cloud import CloudOptions


def _parameters(function):
    described = []
    for each in inspect.signature(function).parameters.values():
        default = "required" if each.default is each.empty else repr(each.default)
        if each.kind is each.VAR_KEYWORD and (keywords := typing.get_args(each.annotation)):
            described += [[name, "KEYWORD_ONLY", "optional"] for name in sorted(keywords[0].__optional_keys__)]
        elif each.name != "self":
            described.append([each.name, each.kind.name, default])
    return described


def _name(value):
    if not inspect.isclass(value):
        return {"parameters": _parameters(value), "members": []}
    if issubclass(value, Exception):
        return {"parameters": [], "members": [base.__name__ for base in value.__mro__]}
    if hasattr(value, "model_fields"):
        fields = value.model_fields
        parameters = [
            [name, "KEYWORD_ONLY", "required" if fields[name].is_required() else "optional"] for name in fields
        ]
    else:
        parameters = _parameters(value.__call__ if getattr(value, "_is_protocol", False) else value)
    return {"parameters": parameters, "members": sorted(name for name in vars(value) if name[0] != "_")}


def _command(command):
    arguments = [[each.name, each.required] for each in command.params if each.param_type_name == "argument"]
    flags = {
        flag: "switch" if each.is_flag else "value"
        for each in command.params
        if each.param_type_name == "option"
        for flag in (*each.opts, *each.secondary_opts)
    }
    return {"arguments": arguments, "flags": flags}


def describe():
    from scanshard.support.config import options

    root = typer.main.get_command(app)
    sections = {"convert": options.ConvertOptions, "train": options.TrainOptions, "cloud": CloudOptions}
    sections |= {"predict": options.PredictOptions, "exams": options.ExamOptions}
    return {
        "names": {name: _name(getattr(scanshard, name)) for name in scanshard.__all__},
        "commands": {name: _command(each) for name, each in {"": root, **root.commands}.items()},
        "config": {
            section: {field.name: repr(getattr(declared(), field.name)) for field in dataclasses.fields(declared)}
            for section, declared in sections.items()
        },
    }
