"""The new tokens of a prefill or a decode step, and their conversion between the packed and the padded layout."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from sparkhf.engine.runtime.devices import to_device


class PackedTokens:
    """The new tokens of several sequences, laid end to end. Only attention needs them padded.

    Args:
        sequences: The new token ids of each sequence.
        start_positions: The position of each sequence's first new token.
        device: The device for the tensors.

    Attributes:
        lengths: The number of new tokens of each sequence, as a NumPy array.
        padded_shape: The number of sequences, and the greatest of their lengths.
        ids: The token ids, [tokens].
        sequence_indices: The index of each token's sequence, [tokens].
        positions: Each token's position in its sequence, [tokens].
        pad_indices: Has shape `padded_shape`. Indexing a packed tensor with it pads that tensor on the right.
        unpad_indices: Has shape [tokens]. Indexing a flattened padded tensor with it drops the padding.
    """

    def __init__(
        self, sequences: Sequence[Sequence[int]], start_positions: Sequence[int], device: torch.device
    ) -> None:
        self.lengths = np.array([len(sequence) for sequence in sequences])
        all_columns = np.arange(self.lengths.max())
        is_token = all_columns < self.lengths[:, None]
        self.padded_shape = is_token.shape
        self.has_equal_lengths = bool(is_token.all())

        sequence_indices, columns = np.nonzero(is_token)
        self.ids = to_device(np.fromiter(chain.from_iterable(sequences), np.int64), device)
        self.sequence_indices = to_device(sequence_indices, device)
        self.positions = to_device(np.asarray(start_positions)[sequence_indices] + columns, device)

        self.unpad_indices = to_device(np.flatnonzero(is_token), device)
        ends = self.lengths.cumsum()[:, None]
        starts = ends - self.lengths[:, None]
        # A sequence is padded by repeating its last token.
        self.pad_indices = to_device(np.minimum(starts + all_columns, ends - 1), device)

    def pad(self, packed: Tensor) -> Tensor:
        """Converts [tokens, heads, head_dim] to [sequences, heads, length, head_dim]."""
        padded = packed.unflatten(0, self.padded_shape) if self.has_equal_lengths else packed[self.pad_indices]
        return padded.transpose(1, 2)

    def unpad(self, padded: Tensor) -> Tensor:
        """Converts [sequences, heads, length, head_dim] to [tokens, heads * head_dim]."""
        flat = padded.transpose(1, 2).flatten(0, 1).flatten(1)
        return flat if self.has_equal_lengths else flat[self.unpad_indices]
