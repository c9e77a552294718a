"""Metrics as scikit-learn, SciPy and ranx compute them."""

import os

import numpy as np
from scipy import stats
from sklearn import metrics as theirs
from sklearn.calibration import calibration_curve

from tests.helpers.training import MOODS


def _per_label(true, predicted, names, **arguments):
    scores = theirs.precision_recall_fscore_support(true, predicted, zero_division=0, **arguments)
    return {
        f"{metric}/{name}": score
        for metric, values in zip(("precision", "recall", "f1"), scores[:3], strict=True)
        for name, score in zip(names, values, strict=True)
    }


def calibration_error(has_label, scores):
    shares, mean_scores = calibration_curve(has_label, scores, pos_label=True, n_bins=10)
    rows = np.bincount(np.searchsorted(np.linspace(0, 1, 11)[1:-1], scores))
    return np.average(np.abs(shares - mean_scores), weights=rows[rows > 0])


def _curve_metrics(has_label, scores, names):
    """Returns each label's two areas and their means. Both arrays have a column for each name."""
    expected = {}
    for metric, function in {
        "roc_auc": theirs.roc_auc_score,
        "average_precision": theirs.average_precision_score,
    }.items():
        for name, column, label_scores in zip(names, has_label.T, scores.T, strict=True):
            is_defined = column.any() and not (metric == "roc_auc" and column.all())
            expected[f"{metric}/{name}"] = function(column, label_scores) if is_defined else None
        defined = [expected[f"{metric}/{name}"] for name in names if expected[f"{metric}/{name}"] is not None]
        expected[metric] = np.mean(defined) if defined else None
    return expected


def class_reference(true, predicted, names, scores=None, positive=None):
    """Returns the expected metrics of single-label classification. `scores` has a column for each name."""
    true, predicted = np.array(true), np.array(predicted)
    positive = positive or (names[1] if len(names) == 2 else None)
    expected = {
        "accuracy": theirs.accuracy_score(true, predicted),
        "macro_f1": theirs.f1_score(true, predicted, average="macro"),
        "matthews": theirs.matthews_corrcoef(true, predicted),
        **_per_label(true, predicted, names, labels=names),
    }
    if scores is not None:
        expected |= _curve_metrics(true[:, None] == np.array(names), scores, names)
        judged = (
            (true == positive, scores[:, names.index(positive)]) if positive else (true == predicted, scores.max(1))
        )
        expected["calibration_error"] = calibration_error(*judged)
    if positive:
        metrics = ("f1", "precision", "recall", *(() if scores is None else ("roc_auc", "average_precision")))
        expected |= {metric: expected[f"{metric}/{positive}"] for metric in metrics}
    return expected


def label_set_reference(true, scores, threshold=0.5):
    """Returns the expected metrics of multi-label classification."""
    predicted = scores >= threshold
    return {
        "accuracy": theirs.accuracy_score(true, predicted),
        **{f"{how}_f1": theirs.f1_score(true, predicted, average=how, zero_division=0) for how in ("macro", "micro")},
        **_per_label(true, predicted, MOODS),
        **_curve_metrics(true, scores, MOODS),
        "calibration_error": np.mean(list(map(calibration_error, true.T, scores.T))),
    }


def number_reference(true, predicted):
    """Returns the expected metrics of regression."""
    correlations = {"pearson": stats.pearsonr(true, predicted)[0], "spearman": stats.spearmanr(true, predicted)[0]}
    return {
        **{name: None if np.isnan(value) else value for name, value in correlations.items()},
        "rmse": theirs.mean_squared_error(true, predicted) ** 0.5,
        "mae": theirs.mean_absolute_error(true, predicted),
    }


def ranking_reference(grades, scores):
    """Returns ranx's metrics. Both arguments have, for each query, a number for each text."""
    os.environ["NUMBA_DISABLE_JIT"] = "1"  # Compiling would take a minute.
    os.environ.setdefault("IR_DATASETS_HOME", os.path.join(os.environ["SPARKHF_CACHE_DIR"], os.pardir, "ir_datasets"))
    import ranx

    names = {"recall_at_10": "recall@10", "mrr": "mrr", "ndcg_at_10": "ndcg@10"}
    found = ranx.evaluate(ranx.Qrels(grades), ranx.Run(scores), list(names.values()))
    return {ours: found[name] for ours, name in names.items()}
