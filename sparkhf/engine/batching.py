"""Batches cut by tokens."""

from collections.abc import Iterator, Sequence


def batches_by_tokens(lengths: Sequence[int], budget: int, pads: bool, ragged: bool = True) -> Iterator[list[int]]:
    """Yields the indices of each batch, longest rows first, so that a lack of memory shows at once.

    A batch costs its rows' tokens or, if it `pads`, its longest row's for each row. Only a single row may cost
    more than `budget`. Unless `ragged`, a batch's rows are all of one length.
    """
    batch: list[int] = []
    cost = 0
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        if batch:
            longest = lengths[batch[0]]
            cost += longest if pads else lengths[index]
            if cost <= budget and (ragged or lengths[index] == longest):
                batch.append(index)
                continue
            yield batch
        batch = [index]
        cost = lengths[index]
    if batch:
        yield batch
