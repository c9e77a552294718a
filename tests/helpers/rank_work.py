"""What the launcher tests have ranks do."""

import json
import os
import signal
from unittest.mock import patch

import psutil

from sparkhf.training.rank_entry import train_on_rank


class Interrupted(Exception):
    """The exception with which `fit_until` stops a training loop."""

    pass


def fit_until(spec, group, step):
    """Trains until the given step is to begin, and then stops as a kill would."""
    from sparkhf.training import loop

    rate_factor = loop.learning_rate_factor

    def or_stop(now, *others):
        if now == step:
            raise Interrupted
        return rate_factor(now, *others)

    try:
        with patch.object(loop, "learning_rate_factor", or_stop):
            train_on_rank(spec, group)
    except Interrupted:
        return
    raise AssertionError(f"the run never came to step {step}")


def try_exchange(group):
    """Compresses made-up gradients for some steps, of which every rank can work out the true mean."""
    import torch

    from sparkhf.distributed import compression
    from sparkhf.distributed.network import bytes_sent

    shapes = {"dense": (700, 300), "sparse": (900, 64), "zero": (5,), "unreached": (3, 7)}
    steps = 12

    def gradients(rank, step):
        chance = torch.Generator().manual_seed(100 * step + rank)
        made = {name: torch.zeros(shape) for name, shape in shapes.items() if name != "unreached" or rank == 1}
        made["dense"] = torch.randn(shapes["dense"], generator=chance) ** 3
        made["sparse"][torch.randint(900, (4,), generator=chance), :3] = 1e-3 * (rank + 1)
        return {name: made[name] + (name == "unreached") for name in made}

    def run(compressed):
        module = torch.nn.ParameterDict({name: torch.full(shape, 1.0 + group.rank) for name, shape in shapes.items()})
        with patch.object(compression, "BUCKET_ROWS", 50):
            exchange = compression.CompressedExchange(module, group, 0.99) if compressed else None
        totals = {name: torch.zeros(shape) for name, shape in shapes.items()}
        before = group.gather(bytes_sent())
        for step in range(steps):
            own = gradients(group.rank, step)
            if not compressed:
                all_reduce(torch.cat([own.get(name, torch.zeros(shapes[name])).flatten() for name in shapes]))
                continue
            with exchange.backward_pass(last=True):
                sum((module[name] * gradient).sum() for name, gradient in own.items()).backward()
            for name, weight in module.items():
                totals[name] += weight.grad
            module.zero_grad()
        return module, exchange, totals, sum(group.gather(bytes_sent())) - sum(before)

    all_reduce = group.hvd.allreduce if hasattr(group, "hvd") else torch.distributed.all_reduce
    (*_, plain_bytes) = run(False)
    (module, exchange, totals, sent) = run(True)
    owed = {id(w): own.clone() for bucket in exchange.buckets for w, own in bucket.views(bucket.residual)}
    everyone = group.gather({name: (totals[name].numpy(), owed[id(w)].numpy()) for name, w in module.items()})
    report = {"fewer bytes": plain_bytes / sent, "weights": group.gather(module["zero"][0].item()), "errors": {}}
    for name, shape in shapes.items():
        all_steps = (gradients(rank, step) for rank in range(group.size) for step in range(steps))
        true = sum(own.get(name, torch.zeros(shape)) for own in all_steps).numpy() / group.size
        given = totals[name].numpy()
        left = sum(own[name][1] for own in everyone) / group.size
        report["errors"][name] = {
            "versions": len({own[name][0].tobytes() for own in everyone}),
            "late": float(((given - true) ** 2).sum() ** 0.5 / ((true**2).sum() ** 0.5 or 1)),
            "lost": float(abs(given + left - true).max() / (abs(true).max() or 1)),
        }
    return report


def report_exchange(path, group):
    """Runs `try_exchange`, and has rank 0 write its report to the path."""
    report = try_exchange(group)
    if group.rank == 0:
        path.write_text(json.dumps(report))


def assert_correct_exchange(report):
    """Asserts that the ranks sent fewer bytes, got identical gradients, and lost no part of any."""
    errors = report["errors"]
    assert report["fewer bytes"] > 3.5
    assert set(report["weights"]) == {1.0}
    assert {own["versions"] for own in errors.values()} == {1}
    assert max(own["lost"] for own in errors.values()) < 1e-5
    assert 0 < errors["dense"]["late"] < 0.2
    assert errors["sparse"]["late"] < 0.02 and errors["unreached"]["late"] < 0.02 and errors["zero"]["late"] == 0


def fit_all(specs, interrupted, tests_pid, report, group):
    """Trains all the specs, and has rank 0 write a report. The `interrupted` ones are first stopped at step 7.

    One launch serves many runs, as starting ranks is most of a tiny run's time.
    """
    for spec in interrupted:
        fit_until(spec, group, step=7)
    found = {"resumed_from": [spec.run.state().step for spec in interrupted], "exchange": try_exchange(group)}
    names = ("NCCL_DEBUG", "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME", "HOROVOD_GLOO_IFACE")
    found["variables"] = group.gather({name: os.environ.get(name) for name in names})[-1]
    found["moved_whole"] = [_train_and_see_if_moved_whole(spec, group) for spec in (*specs, *interrupted)]
    if group.rank == 0:
        tests = psutil.Process(tests_pid)
        sockets = [each for process in (tests, *tests.children(recursive=True)) for each in _sockets(process)]
        addresses = sorted({address.ip for each in sockets for address in (each.laddr, each.raddr) if address})
        listening = sum(each.status == "LISTEN" for each in _sockets(psutil.Process()))
        report.write_text(json.dumps({"addresses": addresses, "listening": listening, **found}))


def _train_and_see_if_moved_whole(spec, group):
    """Trains, and returns whether anything moved the whole model to the device, which on a CPU leaves no trace."""
    from sparkhf.training.learner import Learner

    with patch.object(Learner, "to", autospec=True, side_effect=Learner.to) as move:
        train_on_rank(spec, group)
    return move.called


def _sockets(process):
    try:
        # The test process may also hold a connection to the model hub.
        return [each for each in process.net_connections("tcp") if not each.raddr or each.raddr.port not in (80, 443)]
    except psutil.NoSuchProcess:
        return []


def fail_on_rank_1(how, pids, group):
    """Writes the ranks' process ids to `pids`, and makes rank 1 raise, die or lose its supervisor."""
    everyone = group.gather(os.getpid())
    if group.rank == 1:
        pids.write_text(json.dumps(everyone))
        print("last words")
        if how == "raises":
            raise OSError("the disk is on fire")
        os.kill(os.getpid() if how == "dies" else os.getppid(), signal.SIGKILL)
        signal.pause()
    group.gather(None)
