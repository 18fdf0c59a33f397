"""Every option, declared once for the command line, the config file, the Python functions and the reference."""

from scanshard.support.config.options.converting import ConvertOptions, Encoding, Hints, TaskName
from scanshard.support.config.options.declaration import Topic, UnitName, affecting, declaration_of
from scanshard.support.config.options.predicting import (
    ANSWER_OPTIONS,
    CUTTING_OPTIONS,
    RAW_OPTIONS,
    EmbedOptions,
    EmbedStep,
    PredictOptions,
    ScoreOptions,
    ServeOptions,
)
from scanshard.support.config.options.training import DeviceOptions, ExamOptions, TrainOptions

__all__ = [
    "ANSWER_OPTIONS",
    "CUTTING_OPTIONS",
    "RAW_OPTIONS",
    "ConvertOptions",
    "DeviceOptions",
    "EmbedOptions",
    "EmbedStep",
    "Encoding",
    "ExamOptions",
    "Hints",
    "PredictOptions",
    "ScoreOptions",
    "ServeOptions",
    "TaskName",
    "Topic",
    "TrainOptions",
    "UnitName",
    "affecting",
    "declaration_of",
]
