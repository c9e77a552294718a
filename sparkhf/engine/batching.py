"""Groups sequences of similar length into batches that fit a budget of tokens."""

from collections.abc import Iterator, Sequence


def batches_by_tokens(lengths: Sequence[int], budget: int, pads: bool, ragged: bool = True) -> Iterator[list[int]]:
    """Yields each batch as indices into `lengths`. The longest come first, so that a lack of memory shows at once.

    Args:
        lengths: The number of tokens in each sequence.
        budget: The maximum number of tokens in a batch. Only a batch of a single sequence may have more.
        pads: Whether sequences are padded, so that each counts for as many tokens as the longest in its batch.
        ragged: Whether the sequences of a batch may differ in length.
    """
    batch: list[int] = []
    batch_tokens = 0
    longest_first = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
    for index in longest_first:
        if batch:
            max_length = lengths[batch[0]]
            batch_tokens += max_length if pads else lengths[index]
            fits_in_batch = batch_tokens <= budget and (ragged or lengths[index] == max_length)
            if fits_in_batch:
                batch.append(index)
                continue
            yield batch
        batch = [index]
        batch_tokens = lengths[index]
    if batch:
        yield batch
