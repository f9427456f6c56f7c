"""Ranks as Ray actors. Ray places them and carries `collective_rpc`; steps do not go through it."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any
from unittest import mock

from tokenmill import _core
from tokenmill._options.training import RayPlacementConfig
from tokenmill.errors import DeviceError, EngineStoppedError

try:
    import ray
    from ray._private import node, ray_constants, services
    from ray.util.placement_group import PlacementGroup
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
except ModuleNotFoundError as error:
    raise ValueError(
        f"orchestrator_type='ray' needs {error.name}: pip install 'tokenmill[ray]'"
    ) from None

_PLACEMENT_SECONDS = 120
# A bundle must ask for something. Ranks on the CPU divide their machine's cores among themselves.
_CPU_BUNDLE = {"CPU": 0.01}


class Worker:
    """What `collective_rpc` calls, together with the methods of the extension class."""

    rank = 0
    world_size = 1

    def report_device_id(self) -> str | None:
        """The UUID of this rank's GPU; None on the CPU."""
        index = _gpu_index()
        return None if index is None else _core.gpu_ids()[index]


def _gpu_index() -> int | None:
    """Among the visible GPUs, which Ray has usually cut down to the actor's own."""
    given = [str(gpu) for gpu in ray.get_gpu_ids()]
    if not given:
        return None
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return int(given[0]) if visible is None else visible.split(",").index(given[0])


def _worker_class(extension: str | None) -> type[Worker]:
    if extension is None:
        return Worker
    module, _, name = extension.rpartition(".")
    try:
        found = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"ray_worker_extension_cls={extension!r} must name a class as 'module.Class': {error}"
        ) from None
    if taken := [name for name in dir(Worker) if name[0] != "_" and hasattr(found, name)]:
        raise ValueError(f"ray_worker_extension_cls may not define {', '.join(taken)}")
    return type(name, (Worker, found), {})


class _Actor:
    """One of its two threads serves the engine, and the other takes calls."""

    def prepare(self, extension: str | None, import_path: list[str]) -> str:
        """Returns its machine's address."""
        sys.path += [folder for folder in import_path if folder not in sys.path]
        self._worker = _worker_class(extension)()
        return str(ray.util.get_node_ip_address())

    def serve(self, ticket: str, rank: int, world_size: int) -> None:
        self._worker.rank, self._worker.world_size = rank, world_size
        _core.serve_rank(ticket, rank, _gpu_index())

    def call(self, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return getattr(self._worker, method)(*args, **kwargs)


def _join_or_start_cluster() -> None:
    """A cluster runs the code that it is sent, so a new one keeps to loopback."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if services.get_ray_address_from_environment(None, None) not in (None, "local"):
        ray.init(include_dashboard=False)
        return
    with contextlib.ExitStack() as undo:
        # Ray's only switch for that. It has read it here already, and its processes read it anew.
        if (switch := ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR) not in os.environ:
            undo.callback(os.environ.pop, switch)
            os.environ[switch] = "0"
            undo.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        # Without a dashboard, the API server only collects usage reports, and it asks the cloud's
        # metadata address even when they are off. So does the search for a TPU's type.
        undo.enter_context(mock.patch.object(node.Node, "start_api_server"))
        ray.init(include_dashboard=False, resources={"TPU": 0})


class _Connection:
    """Ray as this process uses it. If that began here, it ends with the last LLM."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._ours = False

    def acquire(self) -> None:
        with self._lock:
            if not ray.is_initialized():
                _join_or_start_cluster()
                self._ours = True
            self._users += 1

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0 and self._ours:
                self._ours = False
                ray.shutdown()


_connection = _Connection()


def _given_places(
    placement: RayPlacementConfig, ranks: int, needs: Mapping[str, float]
) -> list[tuple[Any, int]]:
    """Each rank's group and bundle."""
    groups, indices = placement.placement_groups or (), placement.placement_bundle_indices or ()
    places = [(group, one) for group, listed in zip(groups, indices, strict=True) for one in listed]
    if len(places) != ranks:
        raise ValueError(f"placement_bundle_indices names {len(places)} bundles for {ranks} ranks")
    for group, index in places:
        if not isinstance(group, PlacementGroup):
            raise ValueError(f"placement_groups must hold Ray's placement groups, not {group!r}")
        if not 0 <= index < group.bundle_count:
            raise ValueError(f"there is no bundle {index} in a group of {group.bundle_count}")
        has = group.bundle_specs[index]
        if any(has.get(resource, 0) < amount for resource, amount in needs.items()):
            raise ValueError(f"bundle {index} has {has}, and a rank needs {needs}")
    return places


def _remove_group(group: Any) -> None:
    if ray.is_initialized():
        ray.util.remove_placement_group(group)


class RayWorkers:
    """An actor for each rank, in placement groups. It completes `config` for their engine."""

    def __init__(
        self, config: dict[str, Any], extension: str | None, placement: RayPlacementConfig | None
    ) -> None:
        _core.check_config(config)
        self._class = _worker_class(extension)
        self._actors: list[Any] = []
        self._resources = contextlib.ExitStack()
        _connection.acquire()
        self._resources.callback(_connection.release)
        try:
            self._place(config, placement or RayPlacementConfig())
            self._introduce(config, extension)
        except BaseException:
            self.stop()
            raise

    def _place(self, config: dict[str, Any], placement: RayPlacementConfig) -> None:
        ranks = config["parallel"]["tensor"] * config["parallel"]["pipeline"]
        gpus = int(ray.cluster_resources().get("GPU", 0))
        if config["device"] == "auto" and (gpus == 0 or config["dtype"] == "float32"):
            config["device"] = "cpu"
        on_gpu = config["device"] != "cpu"
        if on_gpu and gpus < ranks:
            raise DeviceError(f"{ranks} ranks need a GPU each, and Ray's cluster has {gpus}")
        bundle = {"GPU": placement.per_worker_gpu_share or 1.0} if on_gpu else _CPU_BUNDLE
        if placement.placement_groups:
            places = _given_places(placement, ranks, bundle)
        else:
            # Whole GPUs, or two ranks with a small share could be given the same one.
            own = ray.util.placement_group([{"GPU": 1.0} if on_gpu else bundle] * ranks, "PACK")
            self._resources.callback(_remove_group, own)
            places = [(own, index) for index in range(ranks)]
        self._resources.callback(self._kill_actors)
        actor: Any = ray.remote(_Actor)
        for group, index in places:
            if not group.wait(_PLACEMENT_SECONDS):
                raise DeviceError(f"Ray found no room for {ranks} ranks in {_PLACEMENT_SECONDS} s")
            options = actor.options(
                num_cpus=bundle.get("CPU", 0),
                num_gpus=bundle.get("GPU", 0),
                max_concurrency=2,
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, index),
            )
            self._actors.append(options.remote())

    def _introduce(self, config: dict[str, Any], extension: str | None) -> None:
        nodes = ray.get([actor.prepare.remote(extension, sys.path) for actor in self._actors])
        # Neighbouring ranks share layers and talk the most, so they get the same machine.
        order = sorted(range(len(nodes)), key=nodes.__getitem__)
        self._actors = [self._actors[index] for index in order]
        here = ray.util.get_node_ip_address()
        host = "" if set(nodes) == {here} else os.environ.get("TOKENMILL_HOST", here)
        rendezvous = config["parallel"]["rendezvous"] = _core.Rendezvous(host)

        def give_up(served: Future[None]) -> None:
            rendezvous.cancel(f"a Ray actor ended before it had joined: {served.exception()}")

        for rank, actor in enumerate(self._actors):
            serving = actor.serve.remote(rendezvous.ticket(), rank, len(nodes))
            serving.future().add_done_callback(give_up)

    def _kill_actors(self) -> None:
        actors, self._actors = self._actors, []
        if ray.is_initialized():
            for actor in actors:
                ray.kill(actor)

    def has(self, method: str) -> bool:
        return isinstance(method, str) and callable(getattr(self._class, method, None))

    def call(
        self,
        method: str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        ranks: Sequence[int] | None,
        *,
        wait: bool,
    ) -> list[Any]:
        """Each rank's result, or without `wait` Ray's reference to it."""
        actors = self._actors
        if not actors:
            raise EngineStoppedError("the engine has been shut down")
        if not self.has(method):
            raise ValueError(f"the workers have no method {method!r}")
        for rank in ranks or ():
            if not (isinstance(rank, int) and 0 <= rank < len(actors)):
                raise ValueError(f"there is no rank {rank!r}: they are 0 to {len(actors) - 1}")
        chosen = actors if ranks is None else [actors[rank] for rank in ranks]
        references = [actor.call.remote(method, args, kwargs) for actor in chosen]
        try:
            return ray.get(references) if wait else references
        except ray.exceptions.RayActorError as error:
            raise EngineStoppedError("the engine has died with one of its ranks") from error

    def stop(self) -> None:
        self._resources.close()
