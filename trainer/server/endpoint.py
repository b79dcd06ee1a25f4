"""The routes, and the queue in front of the one thread that scores."""

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route, Router, request_response

from slotrain._access import TOKEN_HEADER, Access
from slotrain.errors import InputError
from slotrain.trainer.server import bodies, inference_protocol, score
from slotrain.trainer.server.limits import HELD_BYTES_MAX, QUEUE_MAX, RefusalError
from slotrain.trainer.server.metrics import Metrics
from slotrain.trainer.server.model import ServedModel

log = logging.getLogger(__name__)

Handler = Callable[[Request], Awaitable[Response]]

_JSON, _PROMETHEUS = "application/json", "text/plain; version=0.0.4"
_FLUSH_S = 0.25
_ERROR_LENGTH_MAX = 2000
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}


class Endpoint:
    def __init__(self, access: Access, metrics: Metrics) -> None:
        self._access, self._metrics = access, metrics
        #: Another thread replaces it. A request reads it once.
        self.model: ServedModel | None = None
        self._scoring = ThreadPoolExecutor(1, "slotrain-scoring")
        self._queued = self._held_bytes = 0
        routes = [("POST", "/score", "score", self._score)]
        for model in "/v2/models/{name}", "/v2/models/{name}/versions/{version}":
            routes += [
                ("POST", f"{model}/infer", "infer", self._infer),
                ("GET", f"{model}/ready", "health", self._ready),
                ("GET", model, "metadata", self._model_metadata),
            ]
        routes += [
            ("GET", "/v2/health/live", "health", self._live),
            ("GET", "/v2/health/ready", "health", self._ready),
            ("GET", "/v2", "metadata", self._server_metadata),
            ("GET", "/metrics", "metrics", self._report),
        ]
        self.app = Router(
            [
                Route(path, self._guarded(label, handler), methods=[method])
                for method, path, label, handler in routes
            ],
            redirect_slashes=False,
            default=request_response(self._guarded("other", self._unknown)),
            lifespan=self._flushing,
        )

    @contextlib.asynccontextmanager
    async def _flushing(self, app: Any) -> AsyncIterator[None]:
        def flush() -> None:
            asyncio.get_running_loop().call_later(_FLUSH_S, flush)
            self._metrics.flush()

        flush()
        yield

    def _guarded(self, route: str, handler: Handler) -> Handler:
        async def answer(request: Request) -> Response:
            began = time.perf_counter()
            try:
                token = request.headers.get(TOKEN_HEADER, "")
                if route != "health" and not self._access.admits(token):
                    raise RefusalError(401, "the token is wrong or missing")
                response = await handler(request)
            except InputError as error:
                response = _error(400, str(error))
            except RefusalError as error:
                response = _error(error.status, str(error))
            except ClientDisconnect:
                response = _error(408, "the body did not arrive")
            except Exception as error:
                log.exception("a request failed")
                response = _error(500, repr(error))
            self._metrics.answered(route, response.status_code, time.perf_counter() - began)
            return response

        return answer

    def _current(self, request: Request) -> ServedModel:
        if not (model := self.model):
            raise RefusalError(503, "there is no model yet")
        if request.path_params.get("version", str(model.steps)) != str(model.steps):
            raise RefusalError(404, f"the version that is being served is {model.steps}")
        return model

    async def _score(self, request: Request) -> Response:
        def work(model: ServedModel, body: bytes) -> tuple[int, Response]:
            rows, reply = score.answer(model, body)
            return rows, Response(reply, media_type=_JSON)

        return await self._in_turn(request, work)

    async def _infer(self, request: Request) -> Response:
        def work(model: ServedModel, body: bytes) -> tuple[int, Response]:
            name, header = request.path_params["name"], inference_protocol.LENGTH_HEADER
            rows, head, binary = inference_protocol.answer(
                model, name, body, request.headers.get(header)
            )
            if not binary:
                return rows, Response(head, media_type=_JSON)
            content, headers = b"".join([head, *binary]), {header: str(len(head))}
            return rows, Response(content, headers=headers, media_type="application/octet-stream")

        return await self._in_turn(request, work)

    async def _in_turn(
        self, request: Request, work: Callable[[ServedModel, bytes], tuple[int, Response]]
    ) -> Response:
        """A request joins the queue only when it is whole, so a slow client delays nobody."""
        parts: list[bytes] = []

        def run() -> Response:
            encoding = request.headers.get("content-encoding", "").lower()
            model = self._current(request)
            rows, response = work(model, bodies.unpacked(b"".join(parts), encoding))
            self._metrics.scored(model, rows)
            return response

        bodies.check_size(int(request.headers.get("content-length", 0)))
        size_bytes = 0
        try:
            async for part in request.stream():
                parts.append(part)
                size_bytes += len(part)
                self._held_bytes += len(part)
                bodies.check_size(size_bytes)
                if self._queued >= QUEUE_MAX or self._held_bytes > HELD_BYTES_MAX:
                    raise RefusalError(503, "the server is overloaded")
            self._queued += 1
            try:
                return await asyncio.get_running_loop().run_in_executor(self._scoring, run)
            finally:
                self._queued -= 1
        finally:
            self._held_bytes -= size_bytes
            parts.clear()  # An error's traceback would keep them until the next collection.

    async def _live(self, request: Request) -> Response:
        return _json({"live": True})

    async def _ready(self, request: Request) -> Response:
        self._current(request)
        name = request.path_params.get("name")
        return _json({"name": name, "ready": True} if name else {"ready": True})

    async def _server_metadata(self, request: Request) -> Response:
        return _json(inference_protocol.server_metadata())

    async def _model_metadata(self, request: Request) -> Response:
        name = request.path_params["name"]
        return _json(inference_protocol.model_metadata(self._current(request), name))

    async def _report(self, request: Request) -> Response:
        return Response(self._metrics.text(self.model), media_type=_PROMETHEUS)

    async def _unknown(self, request: Request) -> Response:
        raise RefusalError(404, "the routes are POST /score, /v2 and GET /metrics")


def _json(content: Any) -> Response:
    return Response(bodies.dumped(content), media_type=_JSON)


def _error(status: int, cause: str) -> Response:
    content = json.dumps({"error": cause[:_ERROR_LENGTH_MAX]})
    return Response(content, status, _ERROR_HEADERS.get(status), _JSON)
