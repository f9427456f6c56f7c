"""The front's routes. What it can leave to a replica it does, refusals included."""

import asyncio
import functools
import json
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aiohttp
import prometheus_client as prometheus
from fastapi import FastAPI, Request, Response
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.datastructures import Headers

from tokenmill._server import body_json
from tokenmill._server.app import build_app
from tokenmill._server.departure import while_connected
from tokenmill._server.errors import ApiError, ClientLeftError
from tokenmill._server.intake import Intake
from tokenmill._server.keys import Keys
from tokenmill._server.metrics import MEDIA_TYPE, asks_for_text, error_counter
from tokenmill._server.replicas.balancing import Demand, choose, demand_of
from tokenmill._server.replicas.changes import no_replica
from tokenmill._server.replicas.relay import Relay, call_of, died
from tokenmill._server.replicas.replica import Answer, Call, Replica, was_unread
from tokenmill._server.replicas.supervisor import Supervisor
from tokenmill._server.replicas.totals import Totals
from tokenmill._server.request_log import entry_of
from tokenmill._server.responses import json_response
from tokenmill._server.service import Handler, Route, shutting_down
from tokenmill._server.settings import ServerSettings
from tokenmill._server.trainer_routes import is_upload

_SMALL_BODY = 16 * 1024  # It is read on the event loop.
_SOCKET_BUFFER = 256 * 1024  # A larger body cannot all be sent without being read.
_HUGE_BODY = 2 * 2**20
_SCRAPE_SECONDS = 2
_NOT_PROMPTS = (
    "/tokenize",
    "/detokenize",
    "/v1/messages/count_tokens",
    "/v1/responses/input_tokens",
)
_METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")


class _ReplicaCollector(Collector):
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor

    def collect(self) -> Iterator[Metric]:
        name, labels = "tokenmill_replica", ["replica"]
        up = GaugeMetricFamily(f"{name}_up", "Whether it takes requests.", labels=labels)
        load = GaugeMetricFamily(f"{name}_sequences", "Of its open requests.", labels=labels)
        restarts = CounterMetricFamily(f"{name}_restarts", "Since the start.", labels=labels)
        serving = {replica.number: replica for replica in self._supervisor.serving()}
        for number, count in enumerate(self._supervisor.restarts):
            up.add_metric([str(number)], number in serving)
            load.add_metric(
                [str(number)], serving[number].load.sequences if number in serving else 0
            )
            restarts.add_metric([str(number)], count)
        yield from (up, load, restarts)


class _Routes:
    def __init__(self, supervisor: Supervisor, settings: ServerSettings, folder: Path) -> None:
        self._supervisor = supervisor
        self._folder = folder
        self._intake = Intake(settings)
        self._large = ThreadPoolExecutor(2, "tokenmill-request")
        self._huge = ThreadPoolExecutor(1, "tokenmill-huge-request")
        self._totals = Totals()
        self._scraping = asyncio.Lock()
        self._known_routes: set[str] = set()
        self.keys = Keys(settings)
        self.registry = prometheus.CollectorRegistry()
        self.registry.register(_ReplicaCollector(supervisor))
        prometheus.ProcessCollector(registry=self.registry)

    def behind(self, check: Callable[[Headers], object], handle: Handler) -> Handler:
        """A request that fails the check goes to a replica without its body, to be refused."""

        async def checked(request: Request) -> Response:
            try:
                check(request.headers)
            except ApiError:
                return await self._to_one(request, bytearray(), Demand(0))
            return await handle(request)

        return checked

    async def forward(self, request: Request) -> Response:
        self._name_route(request)
        async with self._intake.body(request) as data:
            path = request.scope["path"]
            if not data or (path in _NOT_PROMPTS and b'"previous_response_id"' not in data):
                return await self._to_one(request, data, Demand(0))
            weigh = functools.partial(_demand, data, self.keys.identify(request.headers).identity)
            if len(data) <= _SMALL_BODY:
                return await self._to_one(request, data, weigh())
            pool = self._huge if len(data) > _HUGE_BODY else self._large
            demand = await while_connected(request, asyncio.wrap_future(pool.submit(weigh)))
            return await self._to_one(request, data, demand)

    def _name_route(self, request: Request) -> None:
        if not self._known_routes:
            self._known_routes.update(*(one.facts.routes for one in self._supervisor.up()))
        path = request.scope["path"]
        entry_of(request.scope).route = path if path in self._known_routes else "-"

    async def _to_one(self, request: Request, data: bytearray, demand: Demand) -> Response:
        """One that a replica may have read is never sent again: it may be what killed it."""

        length = len(data)
        spare = bytes(data) if length <= _SOCKET_BUFFER else b""

        async def body() -> AsyncIterator[bytes]:
            yield spare or bytes(data)
            self._intake.release(data)  # A reply can take far longer than its body is needed.

        self._name_route(request)
        entry, call = entry_of(request.scope), call_of(request)
        call = call._replace(headers=[*call.headers, ("content-length", str(length))])
        # One that waits for weights can answer whatever needs no model.
        left = self._supervisor.serving() or ([] if demand.sequences else self._supervisor.up())
        left = [one for one in left if one.number == demand.replica] or left
        while left:
            replica = left.pop(choose([one.load for one in left], demand))
            entry.replica, relay = replica.number, None
            replica.load.begin(demand)
            end = functools.partial(replica.load.end, demand)
            try:
                opening = replica.open(call, body() if length else None)
                relay = Relay(replica, await while_connected(request, opening), end)
            except aiohttp.ClientError as error:
                if not was_unread(error) or (length and not (spare or data)):
                    raise died(replica) from None
                left = [one for one in left if one.is_up]
                continue
            except ClientLeftError:
                entry.is_logged = False
                raise
            finally:
                if relay is None:
                    end()
            entry.is_logged = False  # The replica knows more.
            return relay
        entry.replica = None
        raise self._nobody()

    def _nobody(self) -> ApiError:
        if self._supervisor.is_stopping:
            return shutting_down()
        if any(replica.lacks for replica in self._supervisor.up()):
            message = "the replicas were restarted, and wait for /update_weights"
            return ApiError(503, message, code="engine_not_ready")
        return no_replica()

    async def _from_all(self, request: Request, replicas: list[Replica]) -> dict[Replica, Answer]:
        """The first failure alone, if there is one. A replica that has gone is left out."""
        asking = asyncio.gather(*(replica.ask(call_of(request)) for replica in replicas))
        pairs = zip(replicas, await while_connected(request, asking), strict=True)
        answers = {replica: answer for replica, answer in pairs if answer}
        if not answers:
            raise self._nobody()
        entry_of(request.scope).is_logged = False
        failures = [pair for pair in answers.items() if pair[1].status != 200]
        return dict(failures[:1]) or answers

    async def health(self, request: Request) -> Response:
        if self._supervisor.up():
            return Response()
        raise self._nobody()

    async def health_generate(self, request: Request) -> Response:
        answers = await self._from_all(request, self._supervisor.serving())
        return _response(next(iter(answers.values())))

    async def lists(self, request: Request) -> Response:
        """Each replica's in turn, with its number in each item."""
        answers = await self._from_all(request, self._supervisor.up())
        if (first := next(iter(answers.values()))).status != 200:
            return _response(first)

        def join() -> Response:
            lists = {one.number: json.loads(answer.body) for one, answer in answers.items()}
            return json_response(
                [item | {"replica": at} for at in sorted(lists) for item in lists[at]]
            )

        return await asyncio.wrap_future(self._large.submit(join))

    async def metrics(self, request: Request) -> Response:
        response = await (self.prometheus if asks_for_text(request.headers) else self.lists)(
            request
        )
        response.headers["vary"] = "accept"
        return response

    async def prometheus(self, request: Request) -> Response:
        call = call_of(request)._replace(method="GET", target="/prometheus/metrics")
        async with self._scraping:  # or an older scrape could follow a newer one
            up = self._supervisor.up()
            answers = await asyncio.gather(*(one.ask(call, seconds=_SCRAPE_SECONDS) for one in up))
            texts: dict[Hashable, bytes] = {"front": prometheus.generate_latest(self.registry)}
            for replica, answer in zip(up, answers, strict=True):
                if answer and answer.status == 200:
                    texts[replica] = answer.body
            text = self._totals.text(texts, ["front", *self._supervisor.up()])
        return Response(text, media_type=MEDIA_TYPE)

    async def change(
        self, apply: Callable[[Call, bytes], Awaitable[Answer]], request: Request
    ) -> Response:
        async with self._intake.body(request) as data:
            answer = await apply(call_of(request), bytes(data))
        return self._changed(request, answer)

    def _changed(self, request: Request, answer: Answer) -> Response:
        entry_of(request.scope).is_logged = False
        return _response(self._supervisor.changes.with_version(answer))

    async def update_weights(self, request: Request) -> Response:
        changes = self._supervisor.changes
        try:
            if is_upload(request):
                return await self._upload(request)
            return await self.change(changes.update_weights, request)
        except Exception:
            await changes.abandon_update(call_of(request))
            raise

    async def _upload(self, request: Request) -> Response:
        with tempfile.NamedTemporaryFile(dir=self._folder) as file:
            await self._intake.spool(request, file)
            answer = await self._supervisor.changes.upload_weights(
                call_of(request), Path(file.name)
            )
        return self._changed(request, answer)


def _demand(body: bytearray, identity: bytes) -> Demand:
    try:
        return demand_of(body_json.read_json(bytes(body)), identity)
    except ApiError:
        return Demand(0)


def _response(answer: Answer) -> Response:
    headers = {name.decode().lower(): value.decode() for name, value in answer.headers}
    headers.pop("content-length", None)
    return Response(answer.body, answer.status, headers)


def make_front_app(supervisor: Supervisor, settings: ServerSettings, folder: Path) -> FastAPI:
    routes, changes = _Routes(supervisor, settings, folder), supervisor.changes
    client, observer, operator = (
        functools.partial(routes.behind, check)
        for check in (
            routes.keys.identify,
            routes.keys.require_observer,
            routes.keys.require_operator,
        )
    )
    sleep, pause = (functools.partial(changes.set_mode, kind) for kind in ("sleep", "pause"))
    # A route that changes a server's state belongs here. Any other goes to one replica.
    changing: dict[str, Callable[[Call, bytes], Awaitable[Answer]]] = {
        "/v1/load_lora_adapter": changes.load_adapter,
        "/v1/unload_lora_adapter": changes.unload_adapter,
        "/reset_prefix_cache": changes.reset_prefix_cache,
        **dict.fromkeys(("/sleep", "/wake_up", "/release_memory", "/resume_memory"), sleep),
        **dict.fromkeys(("/pause", "/resume"), pause),
    }
    table: list[Route] = [
        ("GET", "/health", routes.health),
        ("GET", "/health_generate", client(routes.health_generate)),
        ("GET", "/metrics", observer(routes.metrics)),
        ("GET", "/prometheus/metrics", observer(routes.prometheus)),
        ("POST", "/kv_cache_events", operator(routes.lists)),
        *(
            ("GET", path, operator(functools.partial(routes.change, changes.read_state)))
            for path in ("/is_sleeping", "/is_paused")
        ),
        ("POST", "/update_weights", operator(routes.update_weights)),
        *(
            ("POST", path, operator(functools.partial(routes.change, apply)))
            for path, apply in changing.items()
        ),
        *((method, "/{path:path}", client(routes.forward)) for method in _METHODS),
    ]
    return build_app(table, error_counter(routes.registry), settings)
