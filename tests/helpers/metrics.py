"""Metrics as scikit-learn and SciPy compute them."""

import numpy as np
from scipy import stats
from sklearn import metrics as theirs

from tests.helpers.training import MOODS


def class_reference(true, predicted, names):
    """Returns the expected metrics of single-label classification."""
    each = theirs.f1_score(true, predicted, labels=names, average=None, zero_division=0)
    return {
        "accuracy": theirs.accuracy_score(true, predicted),
        "macro_f1": theirs.f1_score(true, predicted, average="macro"),
        "matthews": theirs.matthews_corrcoef(true, predicted),
        **({"f1": each[1]} if len(names) == 2 else {}),
        **{f"f1/{name}": score for name, score in zip(names, each, strict=True)},
    }


def label_set_reference(true, predicted):
    """Returns the expected metrics of multi-label classification."""
    each = theirs.f1_score(true, predicted, average=None, zero_division=0)
    return {
        "accuracy": theirs.accuracy_score(true, predicted),
        **{f"{how}_f1": theirs.f1_score(true, predicted, average=how, zero_division=0) for how in ("macro", "micro")},
        **{f"f1/{name}": score for name, score in zip(MOODS, each, strict=True)},
    }


def number_reference(true, predicted):
    """Returns the expected metrics of regression."""
    correlations = {"pearson": stats.pearsonr(true, predicted)[0], "spearman": stats.spearmanr(true, predicted)[0]}
    return {
        **{name: None if np.isnan(value) else value for name, value in correlations.items()},
        "rmse": theirs.mean_squared_error(true, predicted) ** 0.5,
        "mae": theirs.mean_absolute_error(true, predicted),
    }
