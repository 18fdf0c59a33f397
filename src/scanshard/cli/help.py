"""Lists a command's options under the headings that they declare."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

from typer.core import TyperCommand

from scanshard.support.config.options import Topic, declaration_of

Option = dataclasses.Field[Any]


def by_topic(options: Iterable[Option]) -> Iterator[tuple[str, list[tuple[Option, str]]]]:
    """Yields each heading with its options. An option comes with the kinds that take it, if the heading differs."""
    declared = [(option, declaration_of(option)) for option in options]
    for topic in Topic:
        if own := [(option, each.kinds) for option, each in declared if each.topic is topic]:
            shared = max((kinds for _, kinds in own), key=len) if all(kinds for _, kinds in own) else ()
            heading = f"{topic.value}, for {_listed(shared)}" if len(shared) > 1 else topic.value
            yield heading, [(option, "" if kinds == shared else _listed(kinds)) for option, kinds in own]


def _listed(words: tuple[str, ...]) -> str:
    """
    >>> _listed(("dicom", "images", "text")), _listed(("dicom",))
    ('dicom, images and text', 'dicom')
    """
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def with_default(option: Option) -> str:
    """An option's help, followed by its default if that is worth stating."""
    text = declaration_of(option).help
    if any(option.default is each for each in (None, False, dataclasses.MISSING)) or option.default == ():
        return text
    return f"{text}  [default: {'on' if option.default is True else option.default}]"


class WithTopics(TyperCommand):
    """A command whose flags come from `with_flags`."""

    def options_to_list(self, ctx: Any) -> Iterable[Option]:
        return dataclasses.fields(self.callback.declaration)  # type: ignore[union-attr]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows = {each.name: row for each in self.get_params(ctx) if (row := each.get_help_record(ctx))}
        arguments = [rows[each.name] for each in self.params if each.param_type_name == "argument"]
        sections = {"Arguments": arguments}
        for heading, options in by_topic(option for option in self.options_to_list(ctx) if option.name in rows):
            sections[heading] = [
                (rows[option.name][0], (f"For {kinds}. " if kinds else "") + rows[option.name][1])
                for option, kinds in options
            ]
        sections.setdefault(Topic.RUNNING.value, []).extend([rows["verbose"], rows["help"]])
        for heading, own in sections.items():
            with formatter.section(heading):
                formatter.write_dl(own, col_max=26)
