"""The ROC and calibration curves of a question with a yes or no answer."""

import numpy as np

from scanshard.tasks.charts import DIAGONAL, Plot, Series
from scanshard.tasks.metrics import Finding


def has_both_answers(finding: Finding) -> bool:
    return bool(finding.positive.any() and finding.negative.any())


def roc(title: str, finding: Finding) -> Plot:
    """The ROC curve, with a mark where the threshold puts the model."""
    from sklearn.metrics import roc_curve

    found = finding.metrics(np.ones(len(finding.scores)))
    fpr, tpr, _ = roc_curve(finding.positive[finding.known], finding.scores[finding.known])
    curve = Series(fpr, tpr, label=f"AUC {found['auc']:.3f}")
    mark = Series([1 - found["specificity"]], [found["sensitivity"]], "mark", "where it decides")
    return Plot(title, "1 - specificity", "sensitivity", [DIAGONAL, curve, mark])


def calibration(finding: Finding) -> Plot:
    from sklearn.calibration import calibration_curve

    bins = min(max(finding.known.sum() // 10, 3), 10)
    observed, predicted = calibration_curve(
        finding.positive[finding.known], finding.scores[finding.known], n_bins=bins, strategy="quantile"
    )
    points = Series(predicted, observed, "joined points")
    return Plot("Calibration", "predicted probability", "share that is positive", [DIAGONAL, points])
