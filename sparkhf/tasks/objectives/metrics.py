"""Metrics from counts, which ranks and Spark can both add up. Each equals scikit-learn's, or seqeval's."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from sparkhf.errors import UsageError, did_you_mean, quote_names

# None stands for a metric that is undefined, such as the correlation of a constant.
Metrics = dict[str, float | None]
Counts = Mapping[tuple[str, str], int]

FOUND = "found"
MISSED = "missed"
WRONG = "wrongly given"
LOWER_IS_BETTER = ("loss", "perplexity", "rmse", "mae")
OF_ANSWERS = ("exact_match", "f1")
ROUGES = ("rouge1", "rouge2", "rougeL")
# Besides loss and perplexity. These take generating, so they are measured once, and not after each epoch.
OF_TEXTS = {"generation": (), "summarization": ROUGES, "translation": ("bleu",)}


def class_metrics(confusion: Counts, names: Sequence[str]) -> Metrics:
    """From the number of rows with each true and predicted label. `names` are the model's labels."""
    true: Counter[str] = Counter()
    predicted: Counter[str] = Counter()
    for (label, prediction), count in confusion.items():
        true[label] += count
        predicted[prediction] += count
    rows = true.total()
    right = sum(confusion.get((label, label), 0) for label in true)
    f1 = {
        label: _f1(confusion.get((label, label), 0), true[label] + predicted[label])
        for label in dict.fromkeys([*names, *sorted(true)])
    }
    present = [score for label, score in f1.items() if true[label] + predicted[label]]
    covariance = right * rows - sum(true[label] * predicted[label] for label in true)
    spread = math.prod(rows**2 - sum(count**2 for count in side.values()) for side in (true, predicted))
    return {
        "accuracy": right / rows,
        "macro_f1": sum(present) / len(present),
        **({"f1": f1[names[1]]} if len(names) == 2 else {}),
        "matthews": covariance / math.sqrt(spread) if spread else 0.0,
        **{f"f1/{label}": score for label, score in f1.items()},
    }


def label_set_metrics(outcomes: Counts, names: Sequence[str], accuracy: float) -> Metrics:
    """From how often each label was FOUND, MISSED or WRONG, and the share of rows that had all their labels right."""
    f1 = _f1_by_label(outcomes, names)
    totals = _totals(outcomes)
    return {
        "accuracy": accuracy,
        "macro_f1": sum(f1.values()) / len(f1),
        "micro_f1": _f1(totals[FOUND], totals[FOUND] + totals.total()),
        **{f"f1/{label}": score for label, score in f1.items()},
    }


def entity_metrics(outcomes: Counts, names: Sequence[str]) -> Metrics:
    """From how many entities of each label were FOUND, MISSED or WRONG."""
    totals = _totals(outcomes)
    found = totals[FOUND]
    present = {label for label, _ in outcomes}
    by_label = _f1_by_label(outcomes, names)
    return {
        "f1": _f1(found, found + totals.total()),
        "precision": found / max(found + totals[WRONG], 1),
        "recall": found / max(found + totals[MISSED], 1),
        "macro_f1": sum(by_label[label] for label in present) / max(len(present), 1),
        **{f"f1/{label}": score for label, score in by_label.items()},
    }


def number_metrics(squared_error: float, error: float, pearson: float | None, spearman: float | None) -> Metrics:
    correlations = {"pearson": pearson, "spearman": spearman}
    defined = {name: None if value is None or math.isnan(value) else value for name, value in correlations.items()}
    return {**defined, "rmse": math.sqrt(squared_error), "mae": error}


def _totals(outcomes: Counts) -> Counter[str]:
    return Counter({how: sum(n for (_, own), n in outcomes.items() if own == how) for how in (FOUND, MISSED, WRONG)})


def _f1_by_label(outcomes: Counts, names: Sequence[str]) -> dict[str, float]:
    scores = {}
    for label in dict.fromkeys([*names, *sorted(label for label, _ in outcomes)]):
        found, missed, wrong = (outcomes.get((label, how), 0) for how in (FOUND, MISSED, WRONG))
        scores[label] = _f1(found, 2 * found + missed + wrong)
    return scores


def _f1(found: int, true_and_predicted: int) -> float:
    return 2 * found / true_and_predicted if true_and_predicted else 0.0


def check_metric(metric: str, problem: str, names: Sequence[str]) -> None:
    if problem == "regression":
        known = ["loss", *number_metrics(0, 0, 0, 0)]
    elif problem == "multi-label":
        known = ["loss", *label_set_metrics({}, names, 0)]
    elif problem == "classification":
        known = ["loss", *class_metrics({(names[0], names[0]): 1}, names)]
    elif problem in OF_TEXTS:
        known = ["loss", "perplexity", *OF_TEXTS[problem]]
    else:
        known = list(entity_metrics({}, names) if problem == "entities" else OF_ANSWERS)
    if metric not in known:
        raise UsageError(
            f'There is no metric "{metric}" for {problem}.{did_you_mean(metric, known)} Use {quote_names(known, 12)}.'
        )


def improvement(metric: str, new: float | None, old: float | None) -> float:
    """By how much `new` is better. An undefined score is worse than any other."""
    if new is None or old is None:
        return -math.inf if new is None else math.inf
    return old - new if metric in LOWER_IS_BETTER else new - old
