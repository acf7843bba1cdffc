"""A study as an HTTP service, for back ends in any language.

Each request is one call of `Study`, so an answer means that it is on the disk, and a retry is safe.
Updates run in a process of their own, and no decision waits for one. Nothing that a request holds
is logged.
"""

import asyncio
import base64
import contextlib
import gc
import hmac
import ipaddress
import logging
import os
import secrets
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from datetime import datetime
from importlib import metadata
from typing import Annotated, Any

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline
from pydantic import AliasChoices, BaseModel, ConfigDict, Field
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from posterity._core.errors import InputError, PosterityError, StorageError, whole_number
from posterity.io.writing import csv_text, to_json
from posterity.study.decisions import ConflictError, Decision, NotFoundError, log
from posterity.study.design import seconds
from posterity.study.outcomes import Outcome
from posterity.study.study import Study

MAX_BODY = 65_536  # bytes
_SHORTEST_TOKEN = 16  # characters, where other machines can connect
_POLL = 2.0  # seconds between looks at whether an update is due
_GATHERING = 0.001  # seconds for which a commit waits for other requests
_GARBAGE = 2000  # new objects between collections
_SWITCH_INTERVAL = 0.0002  # seconds, that a decision may wait after each SQL statement for a report
_STATUSES = {NotFoundError: 404, ConflictError: 409, InputError: 422, StorageError: 503}


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class DecisionRequest(_Body):
    """The arguments of `Study.decide`. The state may be given as `context`."""

    subject: int | str
    state: Annotated[
        Any,
        Field(validation_alias=AliasChoices("state", "context"), examples=[{"steps": 4200}]),
    ]
    available: bool = True
    step: int | None = None


class OutcomeRequest(_Body):
    """The arguments of `Study.record`."""

    reward: float | bool | None = None
    next_state: Any = None
    terminated: bool = False
    delivered: Any = None
    dropout: bool | None = None
    restore: bool = False
    confirm: bool = False


class WithdrawalRequest(_Body):
    """The arguments of `Study.withdraw`."""

    erase: bool = False


def application(study: Study, token: str, update: Callable[[], int]) -> FastAPI:
    """The ASGI application. `update` makes a new version, and returns its number."""
    app = FastAPIOffline(  # its page loads no script from elsewhere, which could read the token
        title="posterity study",
        version=metadata.version("posterity"),
        description="Every request needs the bearer token, and any request may be repeated.",
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},
        dependencies=[Depends(HTTPBearer(auto_error=False))],  # for the page; `_Guard` checks it
    )
    writer = _Writer(study)
    app.add_middleware(_Guard, token=token)
    app.add_exception_handler(PosterityError, _refusal)
    app.add_exception_handler(RequestValidationError, _malformed)

    @app.put("/decisions/{key:path}/outcome", response_model=Outcome)
    async def record(key: str, body: OutcomeRequest) -> Response:
        """Store what followed a decision. A repeat changes nothing; a change is a correction."""
        return await writer.answer(lambda: study.record(key, **dict(body)))

    @app.put("/decisions/{key:path}", response_model=Decision)
    async def decide(key: str, body: DecisionRequest) -> Response:
        """Draw an action and store it. The same key gives the same answer again."""
        return await writer.answer(lambda: study.decide(key, **dict(body), wait=False))

    @app.put("/subjects/{subject:path}/withdrawal")
    def withdraw(subject: str, body: WithdrawalRequest | None = None) -> dict[str, bool]:
        """Give a subject no more decisions and, if asked, erase their records for good."""
        study.withdraw(subject, erase=body is not None and body.erase)
        return {"withdrawn": True}

    @app.post("/updates")
    def learn() -> dict[str, int]:
        """Learn from every outcome so far, and answer when that is done."""
        return {"version": update()}

    @app.get("/status")
    def status(policy: bool = False, step: int = 0) -> Response:
        """Counts, and whether updates work. The policy is left out unless it is asked for."""
        return _json(study.status(step, policy=policy))

    @app.get("/export", response_class=Response)
    def export() -> Response:
        """A CSV file with a row for each decision."""
        return Response(csv_text(study.export()), media_type="text/csv")

    @app.get("/report", response_class=Response)
    def report(unblind: bool = False) -> Response:
        """A page with recruitment, missing outcomes and alerts. It is blind unless asked."""
        page = study.report(unblind=unblind)
        return Response(page, media_type="text/html", headers={"Cache-Control": "no-store"})

    return app


def _json(document: Any, status: int = 200) -> Response:
    """With an indent, Python's encoder is slower, and leaves cycles for the garbage collector."""
    return Response(to_json(document, indent=None), status, media_type="application/json")


async def _refusal(request: Request, error: Exception) -> Response:
    status = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 500)
    if isinstance(error, StorageError):
        log.error("%s", error)
    return _json({"detail": str(error)}, status)


async def _malformed(request: Request, error: Any) -> Response:
    fault = error.errors()[0]
    names = [part for part in fault["loc"][1:2] if isinstance(part, str)] or ["The JSON body"]
    return _json({"detail": f"{names[0]}: {fault['msg']}."}, 422)


class _Guard:
    """Checks the token and then the size, before anything else reads a request."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return None
        if not self._has_token(scope):
            detail = "Give the study's token, in the header Authorization: Bearer TOKEN."
            challenge = 'Basic realm="posterity"' if scope["method"] == "GET" else "Bearer"
            refusal = JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": challenge})
            return await refusal(scope, receive, send)
        body, has_more = b"", True
        while has_more:
            message = await receive()
            if message["type"] == "http.disconnect":
                return None
            body, has_more = body + message.get("body", b""), message.get("more_body", False)
            if len(body) > MAX_BODY:
                detail = f"A request may hold at most {MAX_BODY:,} bytes."
                return await _json({"detail": detail}, 413)(scope, receive, send)
        # Clients such as curl call a body a form unless told otherwise.
        scope["headers"] = [(b"content-type", b"application/json"), *scope["headers"]]
        unread = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        async def send_uncached(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"cache-control", b"no-store")]
            await send(message)

        try:
            await self._app(scope, replay, send_uncached)
        except Exception as error:  # the server would log its message, which may quote the request
            frames = "".join(traceback.format_tb(error.__traceback__))
            log.error("A request failed with %s at:\n%s", type(error).__name__, frames)
            await _json({"detail": "The service failed. See its log."}, 500)(scope, receive, send)

    def _has_token(self, scope: Scope) -> bool:
        """A browser may give it as a password, but only to read: it sends a password unasked."""
        scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        if scheme.lower() == b"basic" and scope["method"] == "GET":
            try:
                given = base64.b64decode(given).partition(b":")[2]
            except ValueError:
                return False
        elif scheme.lower() != b"bearer":
            return False
        return hmac.compare_digest(given.strip(), self._token)


class _Writer:
    """Commits together the requests that came during the last commit, since each takes five syncs.

    So a slow disk delays each answer, but does not limit how many there can be. It works in the
    event loop's own thread: another would wait for the interpreter's lock after every statement.
    """

    def __init__(self, study: Study) -> None:
        self._study = study
        self._waiting: list[tuple[Callable[[], Decision | Outcome], asyncio.Future[Any]]] = []

    async def answer(self, call: Callable[[], Decision | Outcome]) -> Response:
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_later(_GATHERING, self._answer_all)
        self._waiting.append((call, future := loop.create_future()))
        if isinstance(result := await future, Exception):
            raise result
        return _json(result.to_dict())

    def _answer_all(self) -> None:
        calls, futures = zip(*self._waiting, strict=True)
        self._waiting.clear()
        for future, result in zip(futures, self._commit(calls), strict=True):
            if not future.cancelled():
                future.set_result(result)

    def _commit(self, calls: Sequence[Callable[[], Any]]) -> list[Any]:
        """Each call's result or error. One that is refused leaves the others as they are."""
        results = []
        try:
            with self._study._store.writing():
                for call in calls:
                    try:
                        results.append(call())
                    except StorageError:
                        raise
                    except Exception as error:
                        results.append(error)
        except Exception as error:
            return [error] * len(calls)
        return results


class _Updates:
    """Runs one update at a time: when asked, and on a schedule."""

    def __init__(self, study: Study, interval: float | None) -> None:
        self._study, self._interval, self._turn = study, interval, threading.Lock()
        self._last = datetime.fromisoformat(study.status(policy=False)["updated_at"]).timestamp()

    def run(self) -> int:
        with self._turn:
            self._last = time.time()
            return self._study.update(isolated=True)

    def keep_schedule(self) -> None:
        while True:
            time.sleep(min(_POLL, self._interval or _POLL))
            with contextlib.suppress(PosterityError):  # it is logged, and marks later decisions
                if self._is_due():
                    self.run()

    def _is_due(self) -> bool:
        if self._interval is None:
            return self._study.update_due
        return time.time() >= self._last + self._interval


def serve(
    study: Study, host: str, port: int, update_every: str | None, announce: Callable[[str], None]
) -> None:
    """Serve until stopped. `announce` is told the address, and the token if it is a new one."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    interval = None if update_every is None else seconds("--update-every", update_every)
    given, updates = os.environ.get("POSTERITY_TOKEN", "").strip(), _Updates(study, interval)
    token = given or secrets.token_urlsafe(32)
    app = application(study, token, updates.run)
    with _listening(host, whole_number("--port", port, 0, 65_535), token) as listener:
        if not given:
            announce(f"POSTERITY_TOKEN is not set, so this run's token is {token}")
        address = f"[{host}]" if ":" in host else host
        announce(f"Serving {study.path} at http://{address}:{listener.getsockname()[1]}")
        threading.Thread(target=updates.keep_schedule, daemon=True).start()
        quiet: dict[str, Any] = {
            "access_log": False,
            "log_level": "warning",
            "server_header": False,
        }
        config = uvicorn.Config(
            app, lifespan="off", ws="none", timeout_graceful_shutdown=5, **quiet
        )
        config.load()
        _keep_pauses_short()
        uvicorn.Server(config).run([listener])


def _keep_pauses_short() -> None:
    """Every request waits while garbage is collected, or another thread holds the interpreter."""
    gc.freeze()  # so that no collection goes through what was imported
    gc.set_threshold(_GARBAGE)  # other commands let it pile up, since they are soon over
    sys.setswitchinterval(_SWITCH_INTERVAL)


def _listening(host: str, port: int, token: str) -> socket.socket:
    try:
        is_local = host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        is_local = False
    if not is_local and len(token) < _SHORTEST_TOKEN:
        raise InputError(
            "Other machines can reach this address, so POSTERITY_TOKEN needs at least "
            f"{_SHORTEST_TOKEN} characters."
        )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each answer waits 40 ms
    return listener
