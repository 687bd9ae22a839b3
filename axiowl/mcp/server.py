"""One MCP server, run once for each pipe, in whichever protocol era the host opens with."""

import contextvars
import time
from collections.abc import AsyncIterator
from typing import Any

import mcp.types as types
import orjson
from anyio.abc import ObjectSendStream
from mcp.server import Server
from mcp.server.stdio import stdio_server
from mcp.shared.message import SessionMessage
from pydantic import ValidationError

from axiowl import __version__
from axiowl.errors import AxiOwlError
from axiowl.mcp.pipe_end import PipeEnd, Request
from axiowl.mcp.tools import INSTRUCTIONS, TOOLS, Call, Tool
from axiowl.model import Json, derived_id
from axiowl.pipeline.graph import own_fault
from axiowl.providers.base import Caller, ToolCall
from axiowl.service import sessions
from axiowl.service.core import Core
from axiowl.wire.connection import Connection

_pipe: contextvars.ContextVar[PipeEnd] = contextvars.ContextVar("pipe")


class _Answers(ObjectSendStream[SessionMessage]):
    """Straight to the pipe. The SDK's own output goes by way of a task, and is left its replies to malformed lines."""

    def __init__(self, pipe: PipeEnd) -> None:
        self._pipe = pipe

    async def send(self, item: SessionMessage) -> None:
        await self._pipe.write(item.message.model_dump_json(by_alias=True, exclude_unset=True) + "\n")

    async def aclose(self) -> None:
        pass


async def serve(core: Core, connection: Connection, caller: Caller, hello: Json, lines: AsyncIterator[bytes]) -> None:
    pipe = PipeEnd(core, connection, caller, hello, lines)
    if pipe.mailbox is not None:
        await core.refresh()
        await sessions.ensure_mailbox(core, pipe.mailbox)
    _pipe.set(pipe)
    try:
        async with stdio_server(pipe, pipe) as (incoming, outgoing), outgoing:  # type: ignore[arg-type]
            await _server.run(incoming, _Answers(pipe), _options)
    finally:
        pipe.close()


def _schema(tool: Tool) -> Json:
    """With no titles and no unions with null, which some hosts' models reject."""
    schema = tool.arguments.model_json_schema()
    for field in schema["properties"].values():
        field |= field.pop("anyOf", [{}])[0]
        del field["title"]
        if field.get("default", 0) is None:
            del field["default"]
    return {key: schema[key] for key in ("type", "properties", "required") if key in schema}


_LISTING = types.ListToolsResult(
    tools=[
        types.Tool(
            name=name,
            description=tool.description,
            input_schema=_schema(tool),
            annotations=types.ToolAnnotations(read_only_hint=True) if tool.read_only else None,
        )
        for name, tool in TOOLS.items()
    ]
)


async def _list_tools(context: Any, params: Any) -> types.ListToolsResult:
    return _LISTING


async def _call_tool(context: Any, params: types.CallToolRequestParams) -> types.CallToolResult:
    try:
        with (pipe := _pipe.get()).serving(context.request_id) as request:
            result, failed = await _run(pipe, request, context, params), False
    except Exception as error:
        result, failed = {"error": own_fault(error).as_json()}, True
    text = types.TextContent(type="text", text=orjson.dumps(result).decode())
    return types.CallToolResult(content=[text], structured_content=result, is_error=failed)


async def _run(pipe: PipeEnd, request: Request, context: Any, params: types.CallToolRequestParams) -> Json:
    core, given = pipe.core, params.arguments or {}
    if not (tool := TOOLS.get(params.name)):
        raise AxiOwlError("bad_request", f"There is no tool {params.name[:60]!r}.", f"The tools: {', '.join(TOOLS)}.")
    party, longest_wait = request.party, 0.0
    await core.refresh()
    if tool.needs_sender:
        client = context.session.client_params
        name = client.client_info.name if client else ""
        host_call = ToolCall(pipe.caller, name, params.name, context.meta or {}, given)
        party.sender, longest_wait = await sessions.identify(core, host_call, pipe.mailbox)
    try:
        arguments = tool.arguments.model_validate(given)
    except ValidationError as error:
        faults = "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()[:5])
        raise AxiOwlError("bad_request", f"{faults}.", "Correct the arguments and call again.") from None

    def new_id(word: str) -> str:
        return derived_id(request.milliseconds, f"{pipe.id} {request.number} {word}")

    def wait(seconds: float) -> float:
        spent = max(0.0, time.time() - request.milliseconds / 1000)  # some of it under an earlier broker, perhaps
        return max(0.0, min(seconds, longest_wait) - spent)

    return await tool.run(Call(core, party, new_id, wait), arguments)


_server: Server[Any] = Server(
    "axiowl", version=__version__, instructions=INSTRUCTIONS, on_list_tools=_list_tools, on_call_tool=_call_tool
)
_server.middleware.clear()  # the SDK's tracing, which has no exporter here
_options = _server.create_initialization_options()
