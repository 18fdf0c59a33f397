"""Holds the competitions' own submissions and metrics, and chooses the exporter for each kind of data."""

from scanshard.fields.schema import Schema
from scanshard.results.competitions.hubmap.exporter import HubmapExporter
from scanshard.results.competitions.rsna.exporter import RsnaExporter
from scanshard.results.exports.base import Exporter
from scanshard.results.exports.heat_maps import HeatMapExporter
from scanshard.results.exports.masks import MaskExporter
from scanshard.results.exports.slide_masks import SlideMaskExporter
from scanshard.results.exports.tables import TableExporter

_OF_KIND: dict[str, tuple[Exporter, ...]] = {
    "rsna": (RsnaExporter(),),
    "hubmap": (HubmapExporter(),),
    "slides": (HeatMapExporter(), SlideMaskExporter()),
    "dicom": (TableExporter(probability_column="label"),),
    "text": (TableExporter(probability_column="toxic", shares=True),),
}
_PLAIN: tuple[Exporter, ...] = (TableExporter(), HubmapExporter(), MaskExporter())


def exporter_for(kind: str, schema: Schema) -> Exporter:
    """The kind's own exporter if it takes a model that was trained on `schema`, else a plain one."""
    return next(each for each in (*_OF_KIND.get(kind, ()), *_PLAIN) if each.takes(schema))


def scorer_for(kind: str) -> Exporter:
    return _OF_KIND.get(kind, _PLAIN)[0]
