"""A model's files as Spark broadcasts: sent once a session, and written out once a node."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from pyspark import SparkContext

from sparkhf.engine import node_cache
from sparkhf.models import Bundle

PIECE_BYTES = 64 << 20


@dataclass(frozen=True)
class Shipment:
    """Pickles to a few bytes a piece."""

    fingerprint: str
    size: int
    pieces: dict[str, list[Any]]  # for each file, its broadcasts

    def stage(self) -> Path:
        return node_cache.ensure(f"files-{self.fingerprint}", self._write)

    def _write(self, folder: Path) -> None:
        for name, pieces in self.pieces.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("wb") as file:
                for piece in pieces:
                    file.write(piece.value)
                    # `.value` would keep the bytes for the worker's life. The piece can be read from disk again.
                    if piece._path is not None:
                        del piece._value


_shipped: WeakKeyDictionary[SparkContext, dict[str, Shipment]] = WeakKeyDictionary()


def ship(context: SparkContext, bundle: Bundle) -> Shipment:
    shipped = _shipped.setdefault(context, {})
    if bundle.fingerprint not in shipped:
        pieces = {}
        for name in bundle.files:
            with (bundle.folder / name).open("rb") as file:
                pieces[name] = [context.broadcast(piece) for piece in iter(lambda: file.read(PIECE_BYTES), b"")]
        shipped[bundle.fingerprint] = Shipment(bundle.fingerprint, bundle.size, pieces)
    return shipped[bundle.fingerprint]
