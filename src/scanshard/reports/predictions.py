"""A prediction's `report.html`."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from sklearn.calibration import calibration_curve
from sklearn.metrics import roc_curve

from scanshard.competitions.rsna.rules import loss_and_weight
from scanshard.imaging.drawing import COLOUR_KEY, PREDICTED, TRUE, encoded, outlined
from scanshard.imaging.resize import resize_smoothly
from scanshard.prediction.results import Results
from scanshard.reports.charts import GREY, chart
from scanshard.reports.examples import Viewer, excerpt, short
from scanshard.reports.page import Page, Picture, Section
from scanshard.reports.training import provenance
from scanshard.shards.dataset import Dataset
from scanshard.support.console import counted
from scanshard.tasks.intervals import WeightedMetrics, interval, resampled_weights
from scanshard.training.card import ModelCard

_HEADER = ("Metric", "Model", "95% interval", "Constant baseline")
_NOTE = "Intervals resample whole patients or groups. The baseline always answers with the training prevalence."
_SHOWN = 6


def write_prediction_report(
    path: str, results: Results, cards: Sequence[ModelCard], input_name: str, dataset: Dataset | None
) -> None:
    card = cards[0]
    sections = _mask_sections(results, card, dataset) if results.slides else _class_sections(results, card, dataset)
    Page(
        f"Predictions of {card.model}" + (f", {len(cards)} models averaged" if len(cards) > 1 else ""),
        f"{counted(len(results.rows), 'record')} of {input_name}."
        + ("" if results.metrics else " They have no labels, so there are no metrics."),
        [*sections, Section("How it was made", table=[("What", "Value"), *provenance(card)])],
    ).write(path)


def _class_sections(results: Results, card: ModelCard, dataset: Dataset | None) -> Iterator[Section]:
    assert results.labels is not None
    assert results.probabilities is not None
    known = results.labels >= 0
    if not known.any():
        with chart("Confidence of the predictions", "probability of the chosen class", "records") as drawing:
            drawing.axes.hist(results.probabilities.max(axis=1), 30, range=(0, 1))
        yield Section("Predictions", pictures=[drawing.picture])
        return
    rows, labels, probabilities = (results.rows.filter(known), results.labels[known], results.probabilities[known])
    charts = _binary_charts(labels, probabilities[:, 1]) if len(card.classes) == 2 else []
    charts.append(_confusion(np.array(results.metrics["confusion_matrix"]), card.classes))
    yield Section("Metrics", _NOTE, [_HEADER, *_metric_rows(results, rows, labels, probabilities, card)], charts)
    if dataset:
        given = probabilities[np.arange(len(labels)), labels]
        order, is_right = np.argsort(given, kind="stable"), probabilities.argmax(axis=1) == labels
        for heading, chosen in (
            ("Most wrong", _classes_in_turn(order[~is_right[order]], labels)),
            ("Most surely right", _classes_in_turn(order[is_right[order]][::-1], labels)),
        ):
            if len(chosen):
                yield _examples(
                    heading, rows.take(chosen[:_SHOWN]), labels[chosen], probabilities[chosen], card, dataset
                )


def _classes_in_turn(rows: NDArray[Any], labels: NDArray[Any]) -> NDArray[Any]:
    """The first row of each class, then the second of each, so that a common class does not hide the others.

    >>> _classes_in_turn(np.array([3, 2, 1, 0]), np.array([1, 0, 0, 0])).tolist()
    [3, 0, 2, 1]
    """
    turns = np.zeros(len(rows), int)
    for label in np.unique(labels[rows]):
        own = labels[rows] == label
        turns[own] = np.arange(own.sum())
    return rows[np.argsort(turns, kind="stable")]


def _metric_rows(
    results: Results, rows: pa.Table, labels: NDArray[Any], probabilities: NDArray[Any], card: ModelCard
) -> Iterator[tuple[str, ...]]:
    measure, metrics = WeightedMetrics(labels, probabilities), results.metrics
    resampled = [measure(weights) for weights in resampled_weights(rows["group"].to_numpy())]
    baseline = WeightedMetrics(labels, np.tile(card.class_shares, (len(labels), 1)))(np.ones(len(labels)))
    if "rsna_loss" in metrics:
        sums = np.array([loss_and_weight(truth, predicted) for truth, predicted in results.exams])
        losses = [np.divide(*(weights @ sums)) for weights in resampled_weights(np.arange(len(sums)))]
        yield ("rsna_loss", f"{metrics['rsna_loss']:.3f}", interval(losses), f"{metrics['rsna_loss_baseline']:.3f}")
    for name in filter(metrics.__contains__, baseline):
        yield (name, f"{metrics[name]:.3f}", interval([each[name] for each in resampled]), f"{baseline[name]:.3f}")
    for language, auc in metrics.get("auc_by_language", {}).items():
        if auc is not None:
            own = rows["language"].to_numpy() == language
            in_language = WeightedMetrics(labels[own], probabilities[own])
            aucs = [in_language(weights)["auc"] for weights in resampled_weights(rows["group"].to_numpy()[own])]
            yield f"auc in {language}", f"{auc:.3f}", interval(aucs), "0.500"


def _binary_charts(labels: NDArray[Any], probability: NDArray[Any]) -> list[Picture]:
    if len(np.unique(labels)) < 2:
        return []
    with chart("ROC", "false positive rate", "true positive rate") as roc:
        roc.axes.plot([0, 1], [0, 1], "--", color=GREY)
        roc.axes.plot(*roc_curve(labels, probability)[:2])
    with chart("Calibration", "predicted probability", "share that is positive") as calibration:
        observed, predicted = calibration_curve(
            labels, probability, n_bins=min(max(len(labels) // 10, 3), 10), strategy="quantile"
        )
        calibration.axes.plot([0, 1], [0, 1], "--", color=GREY)
        calibration.axes.plot(predicted, observed, "o-")
    return [roc.picture, calibration.picture]


def _confusion(matrix: NDArray[Any], classes: Sequence[str]) -> Picture:
    shares = matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1)
    with chart("Confusion matrix", "predicted", "true") as drawing:
        drawing.axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        if len(classes) <= 12:
            names = [short(name, 14) for name in classes]
            drawing.axes.set_xticks(
                range(len(names)), names, rotation=35 * (len(names) > 2), ha="right" if len(names) > 2 else "center"
            )
            drawing.axes.set_yticks(range(len(names)), names)
            for (row, column), count in np.ndenumerate(matrix):
                drawing.axes.text(
                    column,
                    row,
                    count,
                    ha="center",
                    va="center",
                    color="white" if shares[row, column] > 0.55 else "black",
                )
    return drawing.picture


def _examples(
    heading: str, rows: pa.Table, labels: NDArray[Any], probabilities: NDArray[Any], card: ModelCard, dataset: Dataset
) -> Section:
    shown = [
        (row, card.classes[label], f"{card.classes[each.argmax()]} ({each.max():.0%})")
        for row, label, each in zip(rows.to_pylist(), labels, probabilities, strict=False)
    ]
    if card.preprocessing.input == "text":
        table = [(row["id"], true, said, excerpt(dataset, row)) for row, true, said in shown]
        return Section(heading, table=[("Id", "True", "Predicted", "Text"), *table])
    viewer = Viewer(dataset, card.preprocessing)
    pictures = [
        Picture(
            encoded(viewer.view(row)[0], longest_side=320),
            row["id"],
            f"{short(row['id'])}\ntrue: {true}\npredicted: {said}",
        )
        for row, true, said in shown
    ]
    return Section(heading, pictures=pictures, layout="gallery")


def _mask_sections(results: Results, card: ModelCard, dataset: Dataset | None) -> Iterator[Section]:
    scored = [slide for slide in results.slides if slide.dice is not None]
    if scored:
        scores = np.array([slide.dice for slide in scored])
        means = [
            np.average(scores, weights=weights)
            for weights in resampled_weights(np.array([slide.group for slide in scored]))
        ]
        row = (
            "mean Dice of slides",
            f"{scores.mean():.3f}",
            interval(means),
            f"{np.mean([slide.constant_dice for slide in scored]):.3f}",
        )
        yield Section(
            "Metrics",
            "The interval resamples donors. The baseline is the better of marking everything and nothing.",
            [_HEADER, row],
        )
    overlays = [
        Picture(slide.overlay, slide.id, slide.id + ("" if slide.dice is None else f": Dice {slide.dice:.3f}"))
        for slide in sorted(results.slides, key=lambda slide: slide.dice or 0)[: 4 * _SHOWN]
    ]
    yield Section("Slides, the worst first", COLOUR_KEY, pictures=overlays, layout="wide")
    if dataset and scored and results.tile_map and card.preprocessing.input == "image":
        viewer, pictures = Viewer(dataset, card.preprocessing), []
        positive = [tile for tile in results.rows.to_pylist() if tile["mask_pixels"]]
        positive.sort(key=lambda tile: -tile["mask_pixels"])  # from the fullest down, evenly
        for tile in positive[:: max(len(positive) // _SHOWN, 1)][:_SHOWN]:
            picture, mask = viewer.view(tile)
            assert mask is not None
            found = resize_smoothly(results.tile_map(tile), *mask.shape) > 127.5
            panels = picture, outlined(picture, mask, TRUE, 0.25), outlined(picture, found, PREDICTED, 0.25)
            gap = ((0, 0), (0, len(picture) // 32 + 1), (0, 0))
            strip = np.hstack([np.pad(panel, gap, constant_values=255) for panel in panels])
            pictures.append(Picture(encoded(strip, "PNG", 600), tile["id"], tile["id"]))
        yield Section("Tile, truth and prediction", pictures=pictures)
