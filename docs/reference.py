"""Writes reference.md from the options' declarations. Run it with `make docs`."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import typer

from scanshard.cli.commands import app
from scanshard.cli.help import Option, by_topic, with_default
from scanshard.support.config.cloud import CloudOptions, RegisterOptions
from scanshard.support.config.file import KEYS
from scanshard.support.config.options import DeviceOptions, EmbedStep, Topic

PAGE = Path(__file__).with_suffix(".md")
_OPENING = """\
# Reference

This page is written by `make docs` from the code, and lists every command, option and config key. An option has three
spellings: the flag `--label-column`, the config key `label_column`, and the Python keyword `label_column=`. Every
command also takes `--help`, and `--verbose`, which shows the libraries' logs and tracebacks. Paths may be local or
`gs://`.
"""
_SECTIONS = {"convert": "convert", "train": "train", "embed": "embed", "train-exams": "exams", "predict": "predict"}
_DEVICES = [option.name for option in dataclasses.fields(DeviceOptions)]
_HEADER = ("Option", "Meaning", "Default")


def reference() -> str:
    commands = typer.main.get_command(app).commands  # type: ignore[attr-defined]
    overview = [(f"[`{name}`](#{name})", command.help.partition("\n")[0]) for name, command in commands.items()]
    shared = [_row(option, _flags(commands["train"])) for option in dataclasses.fields(DeviceOptions)]
    parts = [
        _OPENING,
        _table(("Command", "Does"), overview),
        "## The config\n\nRelative paths start at the config's own folder.\n",
        _table(("Key", "Meaning"), [(f"`{key}`", meaning) for key, meaning in KEYS.items()]),
        *(part for name, command in commands.items() for part in _command(name, command)),
        "## Devices\n\nEvery command that runs a model takes these. In a config, later steps follow `train`.\n",
        _table(_HEADER, shared),
        "## cloud\n\nThese are the keys of a config's `cloud` section.\n",
        *_topics(dataclasses.fields(CloudOptions), {}),
        "## register\n\nThese are the keys of a config's `register` section.\n",
        *_topics(dataclasses.fields(RegisterOptions), {}),
    ]
    return "\n".join(parts)


def _command(name: str, command: Any) -> Iterator[str]:
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    names = [each.metavar or f"[{each.name.upper()}]" for each in arguments]
    yield f"## {name}\n\n`{' '.join(['scanshard', name, *names])}`\n\n{' '.join(command.help.split())}\n"
    yield _table(("Argument", "Meaning"), [(word, each.help) for word, each in zip(names, arguments, strict=True)])
    flags, declaration = _flags(command), getattr(command.callback, "declaration", None)
    if declaration is None:
        rows = [(_spelled(flag), *_split(flag.help, flag.default)) for flag in flags.values()]
        yield from [_table(_HEADER, rows)] if rows else ()
        return
    if name in _SECTIONS:
        devices = " It also takes [the options for devices](#devices)." * issubclass(declaration, DeviceOptions)
        yield f"In a config, these options go under `{_SECTIONS[name]}`.{devices}\n"
    elif name == "serve":
        yield "A model that is no package also takes [the options for devices](#devices).\n"
    options = dataclasses.fields(EmbedStep if name == "embed" else declaration)
    yield from _topics([option for option in options if option.name not in (*_DEVICES, "hints")], flags)


def _flags(command: Any) -> dict[str, Any]:
    return {each.name: each for each in command.params if each.param_type_name == "option" and each.name != "verbose"}


def _topics(options: Sequence[Option], flags: dict[str, Any]) -> Iterator[str]:
    for heading, own in by_topic(options):
        heading = "Devices, for training alone" if heading == Topic.DEVICES.value else heading
        yield f"**{heading}**\n\n" + _table(_HEADER, [_row(option, flags, kinds) for option, kinds in own])


def _row(option: Option, flags: dict[str, Any], kinds: str = "") -> tuple[str, ...]:
    meaning, default = _split(with_default(option), option.default)
    name = _spelled(flags[option.name]) if option.name in flags else f"`{option.name}`"
    has_no_flag = bool(flags) and option.name not in flags
    return name, f"For {kinds}. " * bool(kinds) + meaning + " It has no flag." * has_no_flag, default


def _spelled(flag: Any) -> str:
    if flag.is_flag:
        return ", ".join(f"`{each}`" for each in (*flag.opts, *flag.secondary_opts))
    return f"`{flag.opts[0]} {flag.metavar or 'TEXT'}`"


def _split(help: str, default: Any) -> tuple[str, str]:
    """Separates an option's meaning from the default that its help states."""
    if stated := re.fullmatch(r"(.*?)\s+\[default: (.*)\]", help):
        return stated[1], stated[2]
    return help, "off" if default is False else default if isinstance(default, str) else ""


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(
        "| " + " | ".join(cell.replace("|", "\\|").replace("*", "\\*") for cell in line) + " |\n" for line in lines
    )


if __name__ == "__main__":
    PAGE.write_text(reference())
