"""One class for each record. Two classes share one logit, that of the second."""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scanshard.fields.base import InputField, Truth
from scanshard.fields.classes import BINARY_CLASSES
from scanshard.formats.tables import Spelled
from scanshard.support.errors import ScanshardError, did_you_mean, some_of
from scanshard.support.messages import log
from scanshard.tasks import metrics
from scanshard.tasks.base import Decision, Measure, Outputs, RecordTask, ops
from scanshard.tasks.charts import MOST_CHARTS, Chart, calibration, confusion, histogram, roc
from scanshard.tasks.metrics import Finding

_MEANS_NO_FINDING = re.compile(
    r"(normal|healthy|negative|neg|controls?|benign|absent|clean|intact|uninfected|unaffected|unenhanced|native|plain"
    r"|without|no)([\W_].*)?|no[nt].*|.*(-|-ve|[\W_]neg(ative)?)",
    re.IGNORECASE,
)


class Classification(RecordTask):
    """Cross-entropy over the classes."""

    smooths = True
    headline = ("auc", "accuracy", "macro_f1")

    def balances(self, field: InputField) -> bool:
        return False

    def check(self, truth: Truth, dataset: str) -> None:
        absent = [name for name, count in zip(self.target.names, self.target.counts(truth), strict=True) if not count]
        if len(self.target.names) - len(absent) < 2:
            raise ScanshardError(
                f"The training data of {dataset} has fewer than two classes, so there is nothing to learn. "
                "Check the labels, and convert again."
            )
        if absent:
            log.warning("The training data has no example of %s.", some_of(absent))

    @property
    def outputs(self) -> int:
        return 1 if self.has_thresholds else len(self.target.names)

    @property
    def has_thresholds(self) -> bool:
        return len(self.target.names) == 2

    def logit_shift(self, drawn: Sequence[float]) -> NDArray[np.float32]:
        """Offsets the balanced drawing of classes, so that the network itself learns the true prevalence."""
        pairs = zip(drawn, self.statistics["shares"], strict=True)
        odds = np.array([np.log(count / sum(drawn) / share) if count else 0.0 for count, share in pairs], np.float32)
        return odds[1:] - odds[0] if self.has_thresholds else odds

    def losses(self, target: Any, logits: Any) -> Any:
        target = ops.reshape(target, (-1,))
        if self.has_thresholds:
            return ops.binary_crossentropy(ops.cast(target, "float32"), logits[:, 0], from_logits=True)
        return ops.sparse_categorical_crossentropy(ops.cast(target, "int32"), logits, from_logits=True)

    def even_losses(self, target: Any, logits: Any) -> Any:
        if self.has_thresholds:
            return ops.softplus(logits[:, 0]) - logits[:, 0] / 2
        return -ops.mean(ops.log_softmax(logits), axis=1)

    def activate(self, logits: Any, ops: Any = ops) -> Any:
        return ops.sigmoid(logits) if self.has_thresholds else ops.softmax(logits)

    def decide(self, thresholds: Sequence[float], given: float | None, positive: str | None) -> Decision:
        names = self.target.names
        if not self.has_thresholds:
            return super().decide(thresholds, given, positive)
        first, second = (bool(_MEANS_NO_FINDING.fullmatch(name)) for name in names)
        if positive is None:  # classes are in alphabetical order, which puts "normal" after "cancer"
            finding = 0 if second and not first else 1
        elif (finding := self.target.position_of(positive)) < 0:
            raise ScanshardError(f"--positive names no class of the model. {did_you_mean(positive, names)}")
        decision = super().decide(thresholds if finding else [1 - each for each in thresholds], given, None)
        is_either = positive is None and first == second and names != BINARY_CLASSES
        return dataclasses.replace(decision, positive=finding, is_either=is_either)

    def measure(self, truth: Truth, outputs: Outputs, decision: Decision) -> Measure:
        probabilities, chosen = self._probabilities(outputs), self._chosen(outputs, decision)
        findings = self._findings(truth, outputs, decision)
        losses = metrics.log_loss(probabilities[np.arange(len(truth)), truth])

        def of(weights: NDArray[Any]) -> dict[str, float]:
            each = {name: finding.metrics(weights) for name, finding in findings.items()}
            found = (
                self._of_both(next(iter(each.values())), decision) if self.has_thresholds else metrics.by_label(each)
            )
            overall = metrics.choice_metrics(truth, chosen, weights)
            log_loss = metrics.ratio(losses @ weights, weights.sum(axis=0))
            return {"auc": found["auc"], **overall, "log_loss": log_loss, **found}

        details: dict[str, Any] = {"confusion_matrix": self._confusion(truth, chosen).tolist()}
        if self.has_thresholds:
            ((name, finding),) = findings.items()
            details |= {"positive_class": name, "threshold": decision.threshold(0), "threshold_source": decision.source}
            denominators = self._of_both(finding.denominators, decision)
        else:
            denominators = metrics.denominators_by_label(findings)
        return Measure(of, denominators | {"accuracy": truth >= 0}, details, takes_columns=True)

    def _of_both(self, found: dict[str, Any], decision: Decision) -> dict[str, Any]:
        """Adds each class's own figures by name, where either of the two may be the finding."""
        if not decision.is_either:
            return found
        negative, positive = self.target.names
        for metric, of_negative in (("sensitivity", "specificity"), ("ppv", "npv")):
            found[f"{metric}_by_class/{negative}"] = found[of_negative]
            found[f"{metric}_by_class/{positive}"] = found[metric]
        return found

    def columns(self, outputs: Outputs, decision: Decision) -> dict[str, Iterable[Any]]:
        return {"label": self._chosen(outputs, decision).tolist(), "probability": Spelled(outputs.max(axis=1))}

    def more_columns(self, outputs: Outputs, decision: Decision) -> list[tuple[str, Iterable[Any]]]:
        names = self.target.names
        if names == BINARY_CLASSES:
            return []
        each = zip(names, map(Spelled, self._probabilities(outputs).T), strict=True)
        return [("class", [names[chosen] for chosen in self._chosen(outputs, decision)]), *each]

    def submitted(self, outputs: Outputs, decision: Decision, probability: str | None) -> dict[str, Iterable[Any]]:
        columns, names = self.columns(outputs, decision), self.target.names
        if probability and self.has_thresholds:
            return {probability: columns["probability"]}
        are_numbers = all(name.lstrip("-").isdecimal() for name in names)
        return {"label": [names[each] for each in columns["label"]] if are_numbers else columns["label"]}

    def evidence(self, logits: Outputs) -> Outputs:
        """Each class's log-odds against all others."""
        if self.has_thresholds:
            return np.hstack([-logits, logits])
        others = np.where(np.eye(self.outputs, dtype=bool), -np.inf, logits[:, None])
        return logits - np.logaddexp.reduce(others, axis=2)

    def heats(self, outputs: Outputs, decision: Decision) -> tuple[Sequence[str], Outputs]:
        names = self.target.names
        if self.has_thresholds:
            return [names[decision.positive]], self._probabilities(outputs)[:, [decision.positive]]
        healthy = [at for at, name in enumerate(names) if _MEANS_NO_FINDING.fullmatch(name)]
        return ([f"not {names[healthy[0]]}"], 1 - outputs[:, healthy]) if len(healthy) == 1 else (names, outputs)

    def errors(self, truth: Truth, outputs: Outputs, decision: Decision) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        return 1 - self._probabilities(outputs)[np.arange(len(truth)), truth], self._chosen(outputs, decision) != truth

    def say(self, output: Outputs, decision: Decision) -> str:
        (chosen,) = self._chosen(output[None], decision)
        return f"{self.target.names[chosen]} ({self._probabilities(output[None])[0, chosen]:.0%})"

    def charts(self, truth: Truth, outputs: Outputs, decision: Decision) -> Iterator[Chart]:
        findings = self._findings(truth, outputs, decision)
        for name, finding in findings.items():
            if len(findings) <= MOST_CHARTS and finding.has_both_answers:
                yield roc("ROC" if self.target.names == BINARY_CLASSES else f"ROC of {name}", finding)
                if self.has_thresholds:
                    yield calibration(finding)
        yield confusion(self._confusion(truth, self._chosen(outputs, decision)), self.target.names)

    def unlabelled_charts(self, outputs: Outputs) -> Iterator[Chart]:
        confidence = {"records": self._probabilities(outputs).max(axis=1)}
        yield histogram("Confidence of the predictions", "probability of the chosen class", confidence, (0, 1))

    def _probabilities(self, outputs: Outputs) -> Outputs:
        return np.hstack([1 - outputs, outputs]) if self.has_thresholds else outputs

    def _chosen(self, outputs: Outputs, decision: Decision) -> NDArray[np.int64]:
        """Of two classes, the threshold decides. Of more, the likeliest is taken."""
        probabilities = self._probabilities(outputs)
        if not self.has_thresholds:
            return probabilities.argmax(axis=1)
        is_found = probabilities[:, decision.positive] >= decision.threshold(0)
        return np.where(is_found, decision.positive, 1 - decision.positive)

    def _findings(self, truth: Truth, outputs: Outputs, decision: Decision) -> dict[str, Finding]:
        """The positive class of two, or else each class against the rest."""
        names, probabilities = self.target.names, self._probabilities(outputs)
        if self.has_thresholds:
            name, scores = names[decision.positive], probabilities[:, decision.positive]
            return {name: Finding(truth == decision.positive, scores, scores >= decision.threshold(0))}
        chosen = probabilities.argmax(axis=1)
        return {name: Finding(truth == at, probabilities[:, at], chosen == at) for at, name in enumerate(names)}

    def _confusion(self, truth: Truth, chosen: NDArray[np.int64]) -> NDArray[np.int64]:
        classes = len(self.target.names)
        return np.bincount(truth * classes + chosen, minlength=classes**2).reshape(classes, classes)
