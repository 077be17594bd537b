"""Starting or joining Ray, and sharing its cores and GPUs among replicas."""

from __future__ import annotations

import importlib
import ipaddress
import logging
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import ray
from ray._private import ray_constants
from ray._private.node import Node

from burnish import _core
from burnish._errors import DeviceError, InputError
from burnish._serve.source import Source, positive

# By default Ray's workers yield to every other process, and Serve kills a proxy that takes 15 s to
# start. On a busy machine a server then never comes up.
_LOCAL_DEFAULTS = {"RAY_worker_niceness": "0", "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "30"}

# A reservation that keeps next to nothing from other work.
_TOKEN = 0.01

_logger = logging.getLogger("burnish")


def start(address: str | None = None, **options: Any) -> None:
    """Joins the cluster at `address`, or starts a Ray that only this machine can reach.

    The local one listens on loopback, has no dashboard, sends no usage statistics and asks no
    cloud for its metadata. `options` are those of `ray.init`.
    """
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address is not None:
        ray.init(address, **options)
        return
    for name, value in _LOCAL_DEFAULTS.items():
        os.environ.setdefault(name, value)
    # Despite its name, this keeps a node on loopback on Linux too. This process has read it
    # already, and Ray's others will.
    os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
    ray_constants.ENABLE_RAY_CLUSTER = False
    # With the dashboard and the statistics off, this server's only job is to ask three clouds'
    # metadata addresses which one it runs in, and no option stops that.
    with mock.patch.object(Node, "start_api_server"):
        ray.init("local", **{"include_dashboard": False, **options})


def keep_replica_on_loopback() -> None:
    """After a replica's constructor, Serve opens a gRPC port on every interface, on any Ray."""
    host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    if not ipaddress.ip_address(host).is_loopback:
        return
    replica: Any = importlib.import_module("ray.serve._private.replica")
    listen, own = replica.add_port_to_grpc_server, f"[{host}]" if ":" in host else host
    replica.add_port_to_grpc_server = lambda server, at: listen(server, at.replace("[::]", own))


def _totals() -> tuple[float, float]:
    """The cores and the GPUs of the cluster, or of this machine if none is joined yet."""
    if ray.is_initialized():
        resources = ray.cluster_resources()
        return resources.get("CPU", 0), resources.get("GPU", 0)
    return len(os.sched_getaffinity(0)), len(_core.available_devices()) - 1


def _cores_of_a_node() -> float:
    if not ray.is_initialized():
        return _totals()[0]
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    cores = [node["Resources"].get("CPU", 0) for node in nodes if node["Alive"]]
    return min(filter(None, cores), default=1)


def _free(resource: str) -> float:
    """What other work has not reserved."""
    if not ray.is_initialized():
        return math.inf
    free: float = ray.available_resources().get(resource, 0)
    return free


def _gpu_share(replicas: int, gpus: float, given: float | None) -> float:
    """Ray packs fractions, so only large ones spread replicas. One GPU needs no spreading."""
    even = _TOKEN if gpus == 1 else max(100 // math.ceil(replicas / gpus) / 100, _TOKEN)
    share = given or even
    if (free := min(_free("GPU"), gpus)) < round(share * replicas, 4):
        _logger.warning(
            "the replicas reserve %g GPUs and %g are free, so some will wait for more; end other "
            "work on this Ray, or give it and them a smaller gpu_share",
            share * replicas,
            free,
        )
    return share


def place(
    model: str | os.PathLike[str],
    replicas: int,
    device: str,
    threads: int | None,
    gpu_share: float | None,
    plugins: Sequence[str | os.PathLike[str]],
    options: Mapping[str, Any],
) -> tuple[Source, dict[str, Any]]:
    """Returns what each replica opens, and the resources that Ray holds for it."""
    replicas = positive("replicas", replicas)
    if device not in ("auto", "cpu", "cuda"):
        raise InputError(
            f'the device is "{device}"; use auto, cpu or cuda, since Ray picks the GPU'
        )
    if gpu_share is not None and not (
        isinstance(gpu_share, int | float) and _TOKEN <= gpu_share <= 1
    ):
        raise InputError(f"gpu_share is {gpu_share!r}; use {_TOKEN} to 1")
    cores, gpus = _totals()
    if device == "auto":
        device = "cuda" if gpus else "cpu"
    if device == "cuda" and not gpus:
        raise DeviceError('Ray sees no GPU; check nvidia-smi, or use the device "cpu"')
    # Other models, and a dataset's other stages, would wait for ever for cores that these held.
    # A token keeps replicas off a head node that offers none.
    spare = min(cores, _free("CPU"))
    resources: dict[str, Any] = {"num_cpus": _TOKEN if spare >= 1 + _TOKEN * replicas else 0}
    if threads is None:
        threads = 1 if device == "cuda" else max(1, int(min(cores // replicas, _cores_of_a_node())))
    elif positive("threads", threads) * replicas < spare and device == "cpu":
        resources["num_cpus"] = threads
    if device == "cuda":
        resources["num_gpus"] = _gpu_share(replicas, gpus, gpu_share)
    libraries = tuple(Path(library).absolute() for library in plugins)
    return Source(Path(model).absolute(), device, threads, libraries, dict(options)), resources
