"""Exact nearest-neighbour search by matrix products, over an index that streams past in blocks."""

import numpy as np

# A tile of scores has at most this many rows and columns, so that it is still in the CPU's cache when it is read.
TILE_QUERIES = 1024
TILE_ROWS = 2048
# If a tile has more than this many times k scores to keep for each query, it is quicker to select among them first.
DENSE_HITS_FACTOR = 4
# Each vector has an id of this type.
ID_TYPE = np.dtype("V16")


class NearestRows:
    """Keeps, for each query, the `k` highest dot products with the vectors that it has been given so far.

    Its memory does not grow with the index. Which of several rows that tie for the last place is kept is arbitrary.

    Args:
        queries: The float32 vectors, of shape (queries, dimensions).
        floor: Only scores above this are kept.

    Attributes:
        scores: The best scores in no order, of shape (queries, k). An empty place has `floor`.
        ids: The ids of their rows, of the same shape.
    """

    def __init__(self, queries: np.ndarray, k: int, floor: float = -np.inf) -> None:
        self.queries = queries
        self.k = k
        self.floor = np.float32(floor)
        self.scores = np.full((len(queries), k), self.floor, np.float32)
        self.ids = np.zeros((len(queries), k), ID_TYPE)

    def add(self, vectors: np.ndarray, ids: np.ndarray) -> None:
        """Compares all queries with a block of the index."""
        for first_row in range(0, len(vectors), TILE_ROWS):
            rows = slice(first_row, first_row + TILE_ROWS)
            for first_query in range(0, len(self.queries), TILE_QUERIES):
                queries = slice(first_query, first_query + TILE_QUERIES)
                self._merge(queries, self.queries[queries] @ vectors[rows].T, ids[rows])

    def matches(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns for each match the index of its query, the id of its row, and its score."""
        is_filled = self.scores > self.floor
        return np.nonzero(is_filled)[0], self.ids[is_filled], self.scores[is_filled]

    def _merge(self, queries: slice, tile: np.ndarray, tile_ids: np.ndarray) -> None:
        """Takes in the *hits*: the tile's scores that beat a query's worst so far. They soon become few."""
        k = self.k
        best_scores = self.scores[queries]
        is_hit = tile > best_scores.min(axis=1, keepdims=True)
        if np.count_nonzero(is_hit) > DENSE_HITS_FACTOR * k * len(tile):
            # NaN would sort above every score.
            is_hit &= tile >= np.partition(np.where(is_hit, tile, -np.inf), -k, axis=1)[:, -k, None]
        hit_queries, hit_rows = np.divmod(np.flatnonzero(is_hit), tile.shape[1])
        if not len(hit_queries):
            return

        # Each query's hits are laid out beside its best so far.
        hit_counts = np.bincount(hit_queries, minlength=len(tile))
        places = k + np.arange(len(hit_queries)) - (hit_counts.cumsum() - hit_counts)[hit_queries]
        scores = np.full((len(tile), k + hit_counts.max()), -np.inf, np.float32)
        ids = np.zeros(scores.shape, ID_TYPE)
        scores[:, :k] = best_scores
        ids[:, :k] = self.ids[queries]
        scores[hit_queries, places] = tile[hit_queries, hit_rows]
        ids[hit_queries, places] = tile_ids[hit_rows]

        kept = np.argpartition(scores, -k, axis=1)[:, -k:]
        self.scores[queries] = np.take_along_axis(scores, kept, axis=1)
        self.ids[queries] = np.take_along_axis(ids, kept, axis=1)
