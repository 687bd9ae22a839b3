"""`copilot --headless --stdio`, the server behind Copilot's SDK. It is the one way to rename a closed session."""

import re
from collections.abc import Mapping

from axiowl.host import children
from axiowl.providers import rpc


class _Framed(rpc.Pipes):
    """Messages behind a `Content-Length` header."""

    async def send(self, message: bytes) -> None:
        await self.stdin.send(b"Content-Length: %d\r\n\r\n%b" % (len(message), message))

    async def receive(self) -> bytes:
        length = re.search(rb"Content-Length: (\d{1,9})", await self.stdout.receive_until(b"\r\n\r\n", 65536))
        if not length or int(length[1]) > rpc.MAX_MESSAGE_BYTES:
            raise ConnectionError("a message has no usable length")
        return await self.stdout.receive_exactly(int(length[1]))


async def rename(program: str, env: Mapping[str, str], session_id: str, name: str) -> None:
    """No model is called. Raises OSError or RpcError."""
    session = {"sessionId": session_id}
    async with (
        children.child([program, "--headless", "--stdio", "--no-auto-update"], env=env) as process,
        rpc.calling(_Framed(process)) as server,
    ):
        await server.call("session.resume", session)
        await server.call("session.name.set", session | {"name": name})
        await server.call("session.destroy", session)  # only detaches: the history stays
