"""The gateway's HTTP server. It runs on a rank's event loop, and accepts only the API keys of running episodes."""

import asyncio
import contextlib
import functools
import json
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import NamedTuple

import msgspec
import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.requests import ClientDisconnect

from megatron_rl.chat.turns import AGENT_NAME_RULE, Speaker, TurnTree, is_agent_name
from megatron_rl.config import DataConfig
from megatron_rl.config.tasks import GatewayConfig
from megatron_rl.gateway.completions import ApiError, CompletionRequest, Json
from megatron_rl.gateway.delivery import Delivery, error_response, run_stopping_error
from megatron_rl.gateway.endpoint import Endpoint
from megatron_rl.gateway.history import History, MatchCounts
from megatron_rl.gateway.parsing import Parser
from megatron_rl.gateway.protocols.anthropic import MessagesBody
from megatron_rl.gateway.protocols.base import RequestBody
from megatron_rl.gateway.protocols.openai_chat import ChatCompletionsBody
from megatron_rl.gateway.protocols.openai_responses import ResponsesBody
from megatron_rl.gateway.session import Session
from megatron_rl.utils import sockets
from megatron_rl.utils.masking import mask_content
from megatron_rl.utils.shared_context import SharedContext
from megatron_rl.utils.warn_once import WarnOnce
from model_bridges.errors import UserError
from model_bridges.runtime.network import allow_many_files


class _Caller(NamedTuple):
    """What an API key stands for."""

    session: Session
    speaker: Speaker


type Handler = Callable[[Request, _Caller], Awaitable[Response]]

ROUTES: dict[str, type[RequestBody]] = {
    "/v1/chat/completions": ChatCompletionsBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
}
"""The paths that sample a reply, with the API that each speaks."""
_TRAINS_BY_PREFIX = {"agent": True, "untrained": False}
"""A request for the model `agent:NAME` or `untrained:NAME` names its own agent."""
KEEP_ALIVE_SECONDS = 3600
"""How long an idle connection stays open. It outlasts any client's, so no request meets a closing connection."""
_PARSING_ERRORS = (msgspec.DecodeError, ValueError, TypeError, LookupError, AttributeError, RecursionError)
"""What parsing raises for a body of the wrong shape."""

logger = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    """A uvicorn server that leaves signals to the run's handlers."""

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


class Gateway:
    """One rank's HTTP server, with a session per episode. It starts listening when the first episode needs it."""

    def __init__(self, config: GatewayConfig, data: DataConfig) -> None:
        self._config = config
        self._data = data.model_copy(update={"allow_image_urls": config.allow_image_urls})
        self._address = SharedContext(self._serve)
        self._callers_by_key: dict[str, _Caller] = {}
        self._sessions_by_tree: dict[TurnTree, Session] = {}
        self._match_counts = MatchCounts()
        self._warned_tools: set[str] = set()
        self._warned_settings: set[str] = set()
        self._warn_once = WarnOnce(logger)

    async def session_for(self, tree: TurnTree) -> Session:
        """Return the session of the episode that has this tree, and open it on first use."""
        address = await self._address.get()
        if tree not in self._sessions_by_tree:
            self._sessions_by_tree[tree] = Session(
                tree,
                open_endpoint=functools.partial(self._open_endpoint, address, tree),
                parser=Parser(self._data),
                history=History(tree, self._match_counts),
                on_close=functools.partial(self._remove_session, tree),
            )
        return self._sessions_by_tree[tree]

    def _open_endpoint(self, address: str, tree: TurnTree, speaker: Speaker) -> Endpoint:
        endpoint = Endpoint(address)
        self._callers_by_key[endpoint.api_key] = _Caller(self._sessions_by_tree[tree], speaker)
        return endpoint

    def _remove_session(self, tree: TurnTree) -> None:
        session = self._sessions_by_tree.pop(tree)
        for endpoint in session.endpoints.values():
            del self._callers_by_key[endpoint.api_key]

    @contextlib.asynccontextmanager
    async def _serve(self) -> AsyncIterator[str]:
        """Run the server on a free port, and yield its URL."""
        host = self._config.host
        try:
            listener = sockets.listen(host, 0)
        except OSError as error:
            raise UserError(f"The gateway cannot listen on env.gateway.host, {host}: {error.strerror}.") from None
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        allow_many_files()
        server_config = uvicorn.Config(
            self._app(),
            log_config=None,
            access_log=False,
            lifespan="off",
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            backlog=4096,
            proxy_headers=False,
            ws="none",
        )
        server = _Server(server_config)
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://{_url_host(host)}:{listener.getsockname()[1]}"
        finally:
            serving.cancel()
            # uvicorn has `servers` only once it has started.
            for listening in getattr(server, "servers", [listener]):
                listening.close()
            for connection in list(server.server_state.connections):
                connection.shutdown()

    def _app(self) -> FastAPI:
        app = FastAPI(openapi_url=None)

        def add_route(path: str, handler: Handler, methods: list[str]) -> None:
            app.add_route(path, self._guarded(handler), methods)

        for path, body_type in ROUTES.items():
            add_route(path, functools.partial(self._reply, body_type), ["POST"])
        add_route("/v1/messages/count_tokens", self._count_tokens, ["POST"])
        add_route("/v1/models", _models, ["GET"])
        add_route("/v1/models/{name:path}", _models, ["GET"])
        add_route("/{path:path}", _not_found, ["GET", "POST", "PUT", "PATCH", "DELETE"])
        return app

    def _guarded(self, handler: Handler) -> Callable[[Request], Awaitable[Response]]:
        """Wrap a handler so that it gets only admitted requests, and its errors become responses."""

        async def guarded(request: Request) -> Response:
            try:
                caller = self._admit(request)
                caller.session.num_arriving += 1
                try:
                    return await handler(request, caller)
                finally:
                    caller.session.num_arriving -= 1
            except ApiError as error:
                return _reject(request, error)
            except (UserError, ClientDisconnect) as error:
                return _reject(request, ApiError(str(error)))
            except asyncio.CancelledError:
                return _reject(request, run_stopping_error())

        return guarded

    def _admit(self, request: Request) -> _Caller:
        """Return whose request this is. The key and the limits are checked before any of the body is read."""
        _, _, bearer_key = request.headers.get("authorization", "").partition(" ")
        header_key = request.headers.get("x-api-key", "")
        caller = self._callers_by_key.get(bearer_key) or self._callers_by_key.get(header_key)
        if caller is None:
            raise ApiError("This is not the key of an episode that is running.", status=401, code="invalid_api_key")
        max_requests = self._config.max_requests
        if caller.session.num_in_flight >= max_requests:
            raise ApiError(
                f"This episode already has {max_requests} requests in flight (env.gateway.max_requests).",
                status=429,
                code="rate_limit_exceeded",
            )
        self._check_body_size(int(request.headers.get("content-length", 0)))
        return caller

    def _check_body_size(self, num_bytes: int) -> None:
        max_bytes = self._config.max_body_bytes
        if num_bytes > max_bytes:
            raise ApiError(
                f"The request is over {max_bytes:,} bytes (env.gateway.max_body_bytes).",
                status=413,
                code="request_too_large",
            )

    async def _read(
        self, body_type: type[RequestBody], request: Request, session: Session
    ) -> tuple[RequestBody, CompletionRequest]:
        """Read a request's body, and return it both in its API's format and parsed."""
        content = bytearray()
        async for chunk in request.stream():
            content += chunk
            self._check_body_size(len(content))  # A chunked request declares no length.
        try:
            # An agent's tool may print its variables, and what the model reads is written to the run's folder.
            masked = mask_content(content.decode())
            body = _decode(masked, body_type)
            return body, body.parse(session.parser)
        except _PARSING_ERRORS as error:
            raise ApiError(f"The request is malformed: {type(error).__name__}: {error}.") from None

    async def _reply(self, body_type: type[RequestBody], request: Request, caller: _Caller) -> Response:
        body, completion_request = await self._read(body_type, request, caller.session)
        self._warn_of_overrides(completion_request, caller.session)
        pending = await caller.session.start(completion_request, _speaker_of(body.model, caller))
        return Delivery(body, caller.session, pending)

    async def _count_tokens(self, request: Request, caller: _Caller) -> Response:
        body, completion_request = await self._read(MessagesBody, request, caller.session)
        count = await caller.session.count_tokens(completion_request, _speaker_of(body.model, caller))
        return _json_response({"input_tokens": count})

    def _warn_of_overrides(self, request: CompletionRequest, session: Session) -> None:
        """Warn about each unsupported tool and ignored setting the first time that a request has it."""
        new_tools = sorted(set(request.unsupported_tools) - self._warned_tools)
        if new_tools:
            self._warned_tools.update(new_tools)
            logger.warning(
                "The agent offers %s, which the gateway cannot provide. The model is not shown such tools.",
                ", ".join(new_tools),
            )
        new_settings = [name for name in request.ignored_settings if name not in self._warned_settings]
        if new_settings:
            self._warned_settings.update(new_settings)
            logger.warning(
                "The agent sets %s, which the gateway overrides: training needs samples of the model's own "
                "distribution, as `rollout` and `eval` set it.",
                ", ".join(new_settings),
            )
        effort = request.reasoning_effort
        if effort and not session.accepted_effort(request):
            self._warn_once(
                "The agent sets reasoning_effort to %.40r, which the chat template does not take. Such requests get "
                "the value in data.chat_template_kwargs, or else the template's default.",
                effort,
            )


def _speaker_of(model: str, caller: _Caller) -> Speaker:
    """Return who replies to a request for `model`: the agent that this names, or else that of the request's key."""
    prefix, colon, agent = model.partition(":")
    if not colon or prefix not in _TRAINS_BY_PREFIX:
        return caller.speaker
    if not is_agent_name(agent):
        raise ApiError(f"The model `{prefix}:NAME` takes {AGENT_NAME_RULE}, but got {agent!r:.80}.")
    return Speaker(agent=agent, train=_TRAINS_BY_PREFIX[prefix])


def _url_host(host: str) -> str:
    """Return how a URL names a server that listens on `host`."""
    if host in ("0.0.0.0", "::"):
        return socket.gethostname()
    is_ipv6 = ":" in host
    return f"[{host}]" if is_ipv6 else host


def _decode(content: str, body_type: type[RequestBody]) -> RequestBody:
    try:
        return msgspec.json.decode(content, type=body_type)
    except msgspec.DecodeError:
        # JavaScript clients may cut a text inside a surrogate pair. Only the standard library reads the half that is
        # left, which then becomes "?".
        repaired = json.dumps(json.loads(content), ensure_ascii=False).encode(errors="replace")
        return msgspec.json.decode(repaired, type=body_type)


async def _models(request: Request, caller: _Caller) -> Response:
    """List the one model, or describe it under any name, with the fields of both OpenAI's and Anthropic's APIs."""
    name = request.path_params.get("name", "policy")
    openai_fields = {"id": name, "object": "model", "created": 0, "owned_by": "megatron-rl"}
    anthropic_fields = {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
    model = openai_fields | anthropic_fields
    if request.path_params:
        return _json_response(model)
    return _json_response({"object": "list", "data": [model], "has_more": False, "first_id": name, "last_id": name})


async def _not_found(request: Request, caller: _Caller) -> Response:
    message = f"There is no {request.method} {request.url.path}. POST to {', '.join(ROUTES)}."
    raise ApiError(message, status=404, code="unknown_url")


def _json_response(value: Json) -> Response:
    return Response(json.dumps(value), media_type="application/json")


def _reject(request: Request, error: ApiError) -> Response:
    """Return an error in the format of the API that the client speaks."""
    is_anthropic = request.url.path.startswith("/v1/messages") or "anthropic-version" in request.headers
    return error_response(error, is_anthropic=is_anthropic)
