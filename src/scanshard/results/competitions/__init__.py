"""Holds the competitions' own submissions and metrics, and chooses the exporter for each kind of data."""

from scanshard.fields.schema import Schema
from scanshard.results.base import Exporter
from scanshard.results.competitions.hubmap import HubmapExporter
from scanshard.results.competitions.rsna import RsnaExporter
from scanshard.results.masks import ImageMaskExporter, VolumeMaskExporter
from scanshard.results.slides import HeatMapExporter, SlideMaskExporter
from scanshard.results.tables import TableExporter

_OF_KIND: dict[str, tuple[Exporter, ...]] = {
    "rsna": (RsnaExporter(),),
    "hubmap": (HubmapExporter(),),
    "slides": (HeatMapExporter(), SlideMaskExporter()),
    "dicom": (TableExporter(probability_column="label"),),
    "text": (TableExporter(probability_column="toxic", shares=True),),
}
_PLAIN: tuple[Exporter, ...] = (TableExporter(), HubmapExporter(), VolumeMaskExporter(), ImageMaskExporter())


def exporter_for(kind: str, schema: Schema) -> Exporter:
    """The kind's own exporter if it takes a model that was trained on `schema`, else a plain one."""
    return next(each for each in (*_OF_KIND.get(kind, ()), *_PLAIN) if each.takes(schema))


def scorer_for(kind: str) -> Exporter:
    return _OF_KIND.get(kind, _PLAIN)[0]
