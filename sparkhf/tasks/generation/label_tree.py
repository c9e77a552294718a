"""The tokens at which a language model decides between labels, and the labels' probabilities from its logits there."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

# The tokens of an answer so far.
Path = tuple[int, ...]


class LabelTree:
    """A trie of the labels' tokens, cut off wherever only one label is left.

    A label's probability is that with which the model would write it if it could write nothing but labels. So the
    tokens after the deciding one count for nothing, and a long label is no less likely than a short one. If all labels
    start with different tokens, the logits after the prompt are all that is needed.

    Args:
        label_by_spelling: For each way to write a label, with its end token, the label's index.

    Attributes:
        children: For each path after which logits are needed, the tokens that may follow. A path comes after its
            parent, and before any path that is outside its subtree.
        depth: How many tokens the longest decision takes.
    """

    def __init__(self, label_by_spelling: Mapping[Path, int]) -> None:
        labels_below: dict[Path, set[int]] = defaultdict(set)
        for spelling, label in label_by_spelling.items():
            for length in range(len(spelling) + 1):
                labels_below[spelling[:length]].add(label)
        self.label_count = len(labels_below[()])
        self.children: dict[Path, list[int]] = {}
        self._label_by_leaf: dict[Path, int] = {}
        for path in sorted(labels_below):
            if path and path[:-1] not in self.children:
                continue
            if path:
                self.children[path[:-1]].append(path[-1])
            if len(labels_below[path]) > 1:
                self.children[path] = []
            else:
                (self._label_by_leaf[path],) = labels_below[path]
        self.depth = max(map(len, self._label_by_leaf))

    def log_probabilities(self, logits_by_path: Mapping[Path, np.ndarray]) -> np.ndarray:
        """Returns [prompts, labels], given the logits of each path's `children`, [prompts, children]."""
        prompt_count = len(logits_by_path[()])
        by_path: dict[Path, np.ndarray] = {(): np.zeros(prompt_count, np.float32)}
        by_label = np.full((prompt_count, self.label_count), -np.inf, np.float32)
        # Logits that have overflowed give NaN, for which the scorer runs the row again in fp32.
        with np.errstate(invalid="ignore"):
            for path, tokens in self.children.items():
                logits = logits_by_path[path]
                steps = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
                by_path |= {(*path, token): by_path[path] + step for token, step in zip(tokens, steps.T, strict=True)}
            for leaf, label in self._label_by_leaf.items():
                by_label[:, label] = np.logaddexp(by_label[:, label], by_path[leaf])
        return by_label
