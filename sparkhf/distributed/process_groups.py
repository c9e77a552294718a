"""The ranks of a run as one of them sees them: alone, through torch.distributed, or through Horovod."""

import os
import socket
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sparkhf.distributed.exchanges import DdpExchange, GradientExchange, HorovodExchange
from sparkhf.distributed.network import own_address
from sparkhf.distributed.rank_info import RankInfo
from sparkhf.engine.runtime.devices import Device
from sparkhf.errors import UsageError, first_line

# Only a bound on hangs: a rank that ends is noticed at once. Others wait this long while one saves a large model.
TIMEOUT = timedelta(minutes=30)


class ProcessGroup:
    """A rank that is alone."""

    def __init__(self, rank_info: RankInfo, size: int, device: Device) -> None:
        self.model_device = device
        self.rank = rank_info.rank
        self.size = size
        self.device = self.model_device.torch_device
        self.model_device.activate()

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value. No rank goes on before all have come here."""
        return [value]

    def broadcast(self, weights: Sequence[Tensor]) -> None:
        """Gives them rank 0's values."""

    def all_to_all(self, rows: Tensor) -> Tensor:
        """Of each rank's rows, cut into a slice for each rank, the slice that is this one's."""
        return rows

    def all_gather(self, rows: Tensor) -> Tensor:
        return rows

    def exchange(self, module: nn.Module) -> GradientExchange:
        return GradientExchange(module)

    def start_process_group(self) -> None:
        """Makes torch.distributed ready, which DeepSpeed needs under any launcher."""
        self._join("127.0.0.1", lambda address: address)

    def _join(self, peer: str, announce: Callable[[tuple[str, int]], tuple[str, int]], port: int = 0) -> None:
        """`peer` is a node of the cluster. `announce` turns each rank's guess at the store's address into rank 0's."""
        if dist.is_initialized():
            return
        interface, host = own_address(peer)
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
        listening = {}
        if self.rank == 0:
            # Left to itself, the store would listen on every interface.
            listener = socket.create_server((host, port))
            port = listener.getsockname()[1]
            listening = {"master_listen_fd": listener.detach()}
        host, port = announce((host, port))
        store = dist.TCPStore(host, port, self.size, self.rank == 0, TIMEOUT, **listening)  # type: ignore[arg-type]
        place = {"RANK": self.rank, "WORLD_SIZE": self.size, "LOCAL_RANK": self.device.index or 0}
        os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR=host, MASTER_PORT=str(port))
        backend = "nccl" if self.device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size, timeout=TIMEOUT)

    def leave(self) -> None:
        self.gather(None)


class TorchProcessGroup(ProcessGroup):
    def __init__(self, rank_info: RankInfo, size: int, device: Device) -> None:
        super().__init__(rank_info, size, device)
        host = os.environ["MASTER_ADDR"]
        port = int(os.environ["MASTER_PORT"])
        self._join(host, lambda own: own if self.rank == 0 else (host, port), port)
        # NCCL refuses ranks that share a GPU, as those that score may.
        self.talk = dist.new_group(backend="gloo", timeout=TIMEOUT) if self.device.type == "cuda" else None

    def gather(self, value: Any) -> list[Any]:
        values = [None] * self.size
        dist.all_gather_object(values, value, self.talk)
        return values

    def broadcast(self, weights: Sequence[Tensor]) -> None:
        for weight in weights:
            dist.broadcast(weight.data, 0)

    def all_to_all(self, rows: Tensor) -> Tensor:
        dist.all_to_all_single(received := torch.empty_like(rows), rows)
        return received

    def all_gather(self, rows: Tensor) -> Tensor:
        received = rows.new_empty(self.size, *rows.shape)
        dist.all_gather(list(received), rows)
        return received.flatten(0, 1)

    def exchange(self, module: nn.Module) -> GradientExchange:
        return DdpExchange(module)


class HorovodProcessGroup(ProcessGroup):
    def __init__(self, rank_info: RankInfo, size: int, device: Device) -> None:
        super().__init__(rank_info, size, device)
        os.environ.setdefault("HOROVOD_GLOO_TIMEOUT_SECONDS", str(TIMEOUT.seconds))
        # At the default of 1 ms, the ranks' talk about what is ready takes time from a CPU that also computes.
        os.environ.setdefault("HOROVOD_CYCLE_TIME", "1" if self.device.type == "cuda" else "10")
        try:
            import horovod.torch as hvd

            hvd.init()
        except (ImportError, AttributeError, OSError) as error:
            raise UsageError(
                f"Horovod does not load beside torch {torch.__version__}. Build it for that torch with "
                f'scripts/build-horovod.sh, or use the launcher "torch". It said: {first_line(error)}'
            ) from error
        self.hvd = hvd

    def gather(self, value: Any) -> list[Any]:
        return self.hvd.allgather_object(value)

    def broadcast(self, weights: Sequence[Tensor]) -> None:
        self.hvd.broadcast_parameters({str(at): weight.data for at, weight in enumerate(weights)}, root_rank=0)

    def all_to_all(self, rows: Tensor) -> Tensor:
        return self.hvd.alltoall(rows, name="slices")

    def all_gather(self, rows: Tensor) -> Tensor:
        return self.hvd.allgather(rows, name="means")

    def exchange(self, module: nn.Module) -> GradientExchange:
        self.broadcast([weight for weight in module.parameters() if weight.requires_grad])
        return HorovodExchange(module, self.hvd)

    def start_process_group(self) -> None:
        self._join(os.environ["HOROVOD_GLOO_RENDEZVOUS_ADDR"], lambda own: self.gather(own)[0])

    def leave(self) -> None:
        super().leave()
        self.hvd.shutdown()


PROCESS_GROUPS: dict[str, type[ProcessGroup]] = {
    "single": ProcessGroup,
    "torch": TorchProcessGroup,
    "horovod": HorovodProcessGroup,
}
