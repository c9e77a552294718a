"""A rank's collective operations with the other ranks, through torch.distributed or Horovod, or with none at all."""

import os
import socket
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sparkhf.distributed.exchanges import DdpExchange, GradientExchange, HorovodExchange
from sparkhf.distributed.network import find_local_address
from sparkhf.distributed.rank_info import RankInfo
from sparkhf.engine.runtime.devices import Device
from sparkhf.errors import UsageError, first_line

# This only bounds a hang, since the supervisors notice at once when a rank ends. It is long because the other ranks
# wait while one saves a large model.
COLLECTIVE_TIMEOUT = timedelta(minutes=30)

# An address is a host and a port.
Address = tuple[str, int]


class ProcessGroup:
    """The ranks of a run, as one of them sees them. This base class is a group of a single rank.

    Every rank must make the same collective calls, in the same order.

    Attributes:
        rank: This rank's number, from 0.
        size: The number of ranks, which torch calls the world size.
        model_device: The CPU or GPU that this rank computes on.
        device: The same device, as a `torch.device`.
    """

    def __init__(self, rank_info: RankInfo, size: int, device: Device) -> None:
        self.model_device = device
        self.rank = rank_info.rank
        self.size = size
        self.device = self.model_device.torch_device
        self.model_device.activate()

    def gather(self, value: Any) -> list[Any]:
        """Returns every rank's `value`, in the order of the ranks. It waits for all, so it is also a barrier."""
        return [value]

    def broadcast(self, weights: Sequence[Tensor]) -> None:
        """Overwrites the weights with the values that they have on rank 0."""

    def all_to_all(self, rows: Tensor) -> Tensor:
        """Cuts `rows` into an equal slice for each rank, and returns the slices that all ranks cut for this one."""
        return rows

    def all_gather(self, rows: Tensor) -> Tensor:
        """Returns the rows of all ranks, concatenated in the order of the ranks."""
        return rows

    def exchange(self, module: nn.Module) -> GradientExchange:
        """Returns a gradient exchange for `module`, and gives its trainable weights the values of rank 0's."""
        return GradientExchange(module)

    def init_torch_distributed(self) -> None:
        """Initializes torch.distributed if that has not been done. DeepSpeed needs it under any launcher."""
        self._init_torch_distributed(peer="127.0.0.1", agree_on_address=lambda local_address: local_address)

    def _init_torch_distributed(self, peer: str, agree_on_address: Callable[[Address], Address], port: int = 0) -> None:
        """Starts a TCPStore on rank 0, and initializes torch's default process group through it.

        Args:
            peer: Any node of the cluster. The route to it decides which interface this rank uses.
            agree_on_address: Takes this rank's address, and returns the address of rank 0's store.
            port: The port for the store. With 0, any free port is taken.
        """
        if dist.is_initialized():
            return
        interface, local_host = find_local_address(peer)
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
        store_options: dict[str, Any] = {}
        if self.rank == 0:
            # Without a socket that is bound already, the store would listen on every interface.
            listener = socket.create_server((local_host, port))
            port = listener.getsockname()[1]
            store_options["master_listen_fd"] = listener.detach()
        store_host, store_port = agree_on_address((local_host, port))
        store = dist.TCPStore(
            store_host,
            store_port,
            world_size=self.size,
            is_master=self.rank == 0,
            timeout=COLLECTIVE_TIMEOUT,
            **store_options,
        )
        os.environ.update(
            RANK=str(self.rank),
            WORLD_SIZE=str(self.size),
            LOCAL_RANK=str(self.device.index or 0),
            MASTER_ADDR=store_host,
            MASTER_PORT=str(store_port),
        )
        backend = "nccl" if self.device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size, timeout=COLLECTIVE_TIMEOUT)

    def leave(self) -> None:
        """Waits until every rank is ready to exit."""
        self.gather(None)


class TorchProcessGroup(ProcessGroup):
    """Ranks that communicate through torch.distributed. The launcher has set MASTER_ADDR and MASTER_PORT.

    Attributes:
        object_group: The group through which `gather` sends Python objects. None stands for the default group.
    """

    def __init__(self, rank_info: RankInfo, size: int, device: Device) -> None:
        super().__init__(rank_info, size, device)
        master_host = os.environ["MASTER_ADDR"]
        master_port = int(os.environ["MASTER_PORT"])

        def store_address(local_address: Address) -> Address:
            return local_address if self.rank == 0 else (master_host, master_port)

        self._init_torch_distributed(peer=master_host, agree_on_address=store_address, port=master_port)
        # NCCL refuses ranks that share a GPU, as scoring ranks may. So objects go through Gloo.
        uses_nccl = self.device.type == "cuda"
        self.object_group = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT) if uses_nccl else None

    def gather(self, value: Any) -> list[Any]:
        values = [None] * self.size
        dist.all_gather_object(values, value, group=self.object_group)
        return values

    def broadcast(self, weights: Sequence[Tensor]) -> None:
        for weight in weights:
            dist.broadcast(weight.data, src=0)

    def all_to_all(self, rows: Tensor) -> Tensor:
        received = torch.empty_like(rows)
        dist.all_to_all_single(received, rows)
        return received

    def all_gather(self, rows: Tensor) -> Tensor:
        received = rows.new_empty(self.size, *rows.shape)
        dist.all_gather(list(received), rows)
        return received.flatten(0, 1)

    def exchange(self, module: nn.Module) -> GradientExchange:
        return DdpExchange(module)


class HorovodProcessGroup(ProcessGroup):
    """Ranks that communicate through Horovod.

    Attributes:
        hvd: The module `horovod.torch`, initialized.
    """

    def __init__(self, rank_info: RankInfo, size: int, device: Device) -> None:
        super().__init__(rank_info, size, device)
        os.environ.setdefault("HOROVOD_GLOO_TIMEOUT_SECONDS", str(COLLECTIVE_TIMEOUT.seconds))
        # In each cycle, the ranks negotiate which tensors are ready. At the default of 1 ms, that takes time from a CPU
        # that also computes.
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
        named_weights = {str(index): weight.data for index, weight in enumerate(weights)}
        self.hvd.broadcast_parameters(named_weights, root_rank=0)

    def all_to_all(self, rows: Tensor) -> Tensor:
        return self.hvd.alltoall(rows, name="slices")

    def all_gather(self, rows: Tensor) -> Tensor:
        return self.hvd.allgather(rows, name="means")

    def exchange(self, module: nn.Module) -> GradientExchange:
        self.broadcast([weight for weight in module.parameters() if weight.requires_grad])
        return HorovodExchange(module, self.hvd)

    def init_torch_distributed(self) -> None:
        self._init_torch_distributed(
            peer=os.environ["HOROVOD_GLOO_RENDEZVOUS_ADDR"],
            agree_on_address=lambda local_address: self.gather(local_address)[0],
        )

    def leave(self) -> None:
        super().leave()
        self.hvd.shutdown()


# The keys are the names of the launchers.
PROCESS_GROUPS: dict[str, type[ProcessGroup]] = {
    "single": ProcessGroup,
    "torch": TorchProcessGroup,
    "horovod": HorovodProcessGroup,
}
