"""One connection to a fleet's server: its stream, this node's consumer and the bucket. The only import of nats-py.

JetStream's API is called directly, so that a node uses just the subjects that its permissions name, and pulls with no
wait for a batch to fill. Nothing here reconnects or retries: at any fault the whole connection is made again.
"""

import asyncio
import base64
import contextlib
import os
import random
import ssl
import time
from collections.abc import AsyncIterator, Callable
from datetime import datetime
from typing import NamedTuple
from urllib.parse import urlsplit

import anyio
import nkeys  # type: ignore[import-untyped]
import orjson
from nats import errors
from nats.aio.client import Client
from nats.aio.msg import Msg

from axiowl.errors import AxiOwlError
from axiowl.model import Json
from axiowl.relay.membership import (
    BUCKET_STREAM,
    KEYS,
    LIVE,
    MAIL,
    NEWS,
    STREAM,
    Membership,
    inbox_of,
    is_member_name,
)
from axiowl.text import one_line

_SECONDS = 5
_PULL_PACKETS, _PULL_SECONDS = 64, 4
_PACKET_BYTES = 512 * 2**10
_UNSENT_BYTES, _LIVE_BYTES = 4 * 2**20, 64 * 2**20
_GETS_AT_ONCE = 32
_NANO = 10**9
_NO_STREAM, _NO_CONSUMER, _NO_MESSAGE, _NO_CLUSTER, _NOT_ENABLED = 10059, 10014, 10037, 10074, (10039, 10076)
_STREAMS = {
    STREAM: {"subjects": [f"{MAIL}.*.*"], "retention": "workqueue", "max_age": 7 * 86_400 * _NANO},
    # A key-value bucket, but with no roll-up header, by which any member could empty it.
    BUCKET_STREAM: {"subjects": [f"{KEYS}.>"], "max_msgs_per_subject": 1, "deny_delete": True, "discard": "new"},
}


class Packet(NamedTuple):
    node: str
    """From the subject, which the server lets only that node write to. Empty if the subject is not as it should be."""
    data: bytes
    stored_at: float = 0.0
    """By the server's clock."""
    receipt: str = ""


class Entry(NamedTuple):
    node: str
    data: bytes
    """Empty once the node has left."""
    stored_at: float


class Bookmark:
    """How far the bucket has been read."""

    created, seq = "", 0


def new_key() -> bytes:
    return bytes(nkeys.encode_seed(os.urandom(32), nkeys.PREFIX_BYTE_USER))


def public_key(seed: bytes) -> str:
    return str(nkeys.from_seed(bytearray(seed.strip())).public_key.decode())


class Bus:
    def __init__(self, membership: Membership) -> None:
        self.name = membership.name
        self.news = asyncio.Event()
        self.on_trouble: Callable[[str, AxiOwlError], None] = lambda node, error: None
        self._membership = membership
        self._client = Client()
        self._server, self._is_connecting = "", True
        self._inbox = f"{inbox_of(self.name)}.{os.urandom(8).hex()}"
        self._unsent: list[tuple[str, bytes, str]] = []
        self._live: list[Packet] = []
        self._unsent_bytes = self._live_bytes = 0
        self._posted, self._has_room, self._has_live = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._fault: asyncio.Future[AxiOwlError] = asyncio.get_running_loop().create_future()

    @property
    def packet_bytes(self) -> int:
        return min(self._client.max_payload, _PACKET_BYTES)

    @property
    def other_servers(self) -> list[str]:
        return [f"nats://{server.netloc}" for server in self._client.discovered_servers]

    @contextlib.asynccontextmanager
    async def open(self, other_servers: list[str]) -> AsyncIterator[None]:
        """The body is cancelled when the connection fails, and this raises why."""
        try:
            await self._connect(other_servers)
            async with anyio.create_task_group() as group:
                group.start_soon(self._watch)
                group.start_soon(self._write)
                try:
                    await self._api("INFO")
                except errors.NoRespondersError:
                    raise self._no_jetstream() from None
                yield
                group.cancel_scope.cancel()
        except* (AxiOwlError, errors.Error, OSError) as faults:
            first: BaseException = faults
            while isinstance(first, BaseExceptionGroup):
                first = first.exceptions[0]
            raise self._translate(first) from None
        finally:
            self._fail(ConnectionAbortedError())
            self._unsent_bytes = 0
            self._has_room.set()
            with anyio.move_on_after(1, shield=True), contextlib.suppress(Exception):
                await self._client.close()

    async def create_streams(self, replicas: int | None = None) -> None:
        """Those that are missing."""
        for name, config in _STREAMS.items():
            if await self._api(f"STREAM.INFO.{name}", missing=_NO_STREAM):
                continue
            create, config = f"STREAM.CREATE.{name}", {"name": name, "storage": "file", **config}
            if not await self._api(create, config | {"num_replicas": replicas or 3}, missing=_NO_CLUSTER):
                await self._api(create, config | {"num_replicas": 1})

    async def prepare(self) -> None:
        """Make this node's consumer, and the streams too where the server lets a node do that."""
        subject = f"{MAIL}.{self.name}.*"
        config = {
            "durable_name": self.name,
            "filter_subject": subject,
            "ack_policy": "explicit",
            "ack_wait": 15 * _NANO,
            "max_deliver": 10,  # a part of a frame whose other parts were lost is never acknowledged
        }
        create = f"CONSUMER.CREATE.{STREAM}.{self.name}.{subject}", {"stream_name": STREAM, "config": config}
        has_bucket = await self._api(f"STREAM.INFO.{BUCKET_STREAM}", missing=_NO_STREAM)
        if has_bucket and await self._api(f"CONSUMER.INFO.{STREAM}.{self.name}", missing=(_NO_STREAM, _NO_CONSUMER)):
            return
        if not has_bucket or not await self._api(*create, missing=_NO_STREAM):
            await self.create_streams()
            await self._api(*create)

    async def is_name_in_use(self) -> bool:
        try:
            await self._client.request(f"{LIVE}.{self.name}.{self.name}", timeout=2)
        except errors.NoRespondersError:
            return False
        except TimeoutError:
            pass
        return True

    async def withdraw(self) -> None:
        await self.put(b"")
        await self._api(f"CONSUMER.DELETE.{STREAM}.{self.name}", missing=_NO_CONSUMER)

    def post(self, node: str, packet: bytes, keep: bool) -> None:
        """The server answers to the reply subject if the stream has taken it, has refused it, or no one is there."""
        subject, kind = (MAIL, "kept") if keep else (LIVE, "live")
        self._queue(f"{subject}.{node}.{self.name}", packet, f"{self._inbox}.{kind}.{node}")

    def acknowledge(self, packet: Packet) -> None:
        if packet.receipt:
            self._queue(packet.receipt, b"", "")

    async def writable(self) -> None:
        while self._unsent_bytes > _UNSENT_BYTES:
            self._has_room.clear()
            await self._has_room.wait()

    async def listen(self) -> None:
        async def live(message: Msg) -> None:
            if self._live_bytes < _LIVE_BYTES:  # what is dropped is sent again
                self._live.append(Packet(self._sender(message, LIVE), message.data))
                self._live_bytes += len(message.data) + 256
                self._has_live.set()

        async def news(message: Msg) -> None:
            self.news.set()

        await self._client.subscribe(f"{LIVE}.{self.name}.*", cb=live)
        await self._client.subscribe(f"{NEWS}.*", cb=news)
        await self._client.subscribe(f"{self._inbox}.*.*", cb=self._on_answer)

    async def live(self) -> AsyncIterator[list[Packet]]:
        """Whatever has come straight from other nodes."""
        while True:
            await self._has_live.wait()
            self._has_live.clear()
            packets, self._live, self._live_bytes = self._live, [], 0
            yield packets

    async def mail(self) -> AsyncIterator[list[Packet]]:
        """Whatever has arrived from the consumer. The next pull is under way while the caller commits."""
        arrived: list[Msg] = []
        stirred, wanted = asyncio.Event(), 0

        async def gather(message: Msg) -> None:
            arrived.append(message)
            stirred.set()

        await self._client.subscribe(inbox := f"{self._inbox}.mail", cb=gather)
        pull = orjson.dumps({"batch": _PULL_PACKETS, "expires": _PULL_SECONDS * _NANO})
        packets: list[Packet] = []
        while True:
            if wanted <= 0:
                wanted = _PULL_PACKETS
                await self._client.publish(f"$JS.API.CONSUMER.MSG.NEXT.{STREAM}.{self.name}", pull, inbox)
            if packets:
                yield packets
            async with asyncio.timeout(_PULL_SECONDS + 2):
                await stirred.wait()
            stirred.clear()
            messages, packets = arrived.copy(), []
            arrived.clear()
            for message in messages:
                if message.reply.startswith("$JS.ACK."):
                    wanted -= 1
                    stored_at = message.metadata.timestamp.timestamp()
                    packets.append(Packet(self._sender(message, MAIL), message.data, stored_at, message.reply))
                elif (status := message.headers or {}).get("Status") == "408":
                    wanted = 0
                elif "Status" in status:
                    raise self._unreachable(f"its consumer said {status['Status']} {status.get('Description', '')}")

    async def put(self, entry: bytes) -> float:
        """Write this node's key, and tell the others to read it. Returns about when, by our clock."""
        headers, before = None if entry else {"KV-Operation": "DEL"}, time.time()
        answer = await self._client.request(f"{KEYS}.{self.name}", entry, _SECONDS, headers=headers)
        if error := orjson.loads(answer.data).get("error"):
            raise self._refused(error)
        at = (before + time.time()) / 2
        await self._client.publish(f"{NEWS}.{self.name}")
        return at

    async def entry(self, node: str) -> Entry | None:
        return await self._get({"last_by_subj": f"{KEYS}.{node}"})

    async def changes(self, bookmark: Bookmark) -> list[Entry]:
        """The keys that were written since the bookmark, which this moves on. A watch would cost a consumer each."""
        info = await self._api(f"STREAM.INFO.{BUCKET_STREAM}")
        state, found = info["state"], list[Entry]()
        last, wanted = state["last_seq"], list[Json]()
        if info["created"] == bookmark.created and 0 <= last - bookmark.seq <= state["messages"]:
            wanted += ({"seq": seq} for seq in range(bookmark.seq + 1, last + 1))
        else:
            listed = await self._api(f"STREAM.INFO.{BUCKET_STREAM}", {"subjects_filter": f"{KEYS}.*"})
            wanted += ({"last_by_subj": key} for key in listed["state"].get("subjects", ()))

        async def fetch() -> None:
            while wanted:
                if entry := await self._get(wanted.pop()):
                    found.append(entry)

        async with anyio.create_task_group() as group:
            for _ in range(min(len(wanted), _GETS_AT_ONCE)):
                group.start_soon(fetch)
        bookmark.created, bookmark.seq = info["created"], last
        return list({entry.node: entry for entry in sorted(found, key=lambda each: each.stored_at)}.values())

    async def _get(self, which: Json) -> Entry | None:
        if not (answer := await self._api(f"STREAM.MSG.GET.{BUCKET_STREAM}", which, missing=_NO_MESSAGE)):
            return None
        stored = answer["message"]
        node, at = stored["subject"].removeprefix(f"{KEYS}."), datetime.fromisoformat(stored["time"]).timestamp()
        return Entry(node, base64.b64decode(stored.get("data", "")), at) if is_member_name(node) else None

    async def _api(self, subject: str, request: Json | None = None, missing: int | tuple[int, ...] = ()) -> Json:
        """Empty if the error is one of `missing`."""
        message = await self._client.request(f"$JS.API.{subject}", orjson.dumps(request) if request else b"", _SECONDS)
        answer: Json = orjson.loads(message.data)
        if not (error := answer.get("error")):
            return answer
        if error.get("err_code") in (missing if isinstance(missing, tuple) else (missing,)):
            return {}
        raise self._refused(error)

    async def _connect(self, other_servers: list[str]) -> None:
        listed = self._membership.servers
        options = await anyio.to_thread.run_sync(self._options)
        failures = []
        for server in (*random.sample(listed, len(listed)), *(each for each in other_servers if each not in listed)):
            self._client, self._server = Client(), server
            named = server if server in listed else listed[0]
            secure = self._membership.needs_tls(named) or self._membership.needs_tls(server)
            tls: Json = {"tls": options["tls"] if secure else None, "tls_hostname": urlsplit(named).hostname}
            try:
                await self._client.connect(server, **options | tls)
            except (errors.Error, OSError) as error:
                failures.append(self._translate(error))
                with contextlib.suppress(Exception):
                    await self._client.close()
            else:
                self._is_connecting = False
                return
        raise next((each for each in failures if each.code != "node_unreachable"), failures[0])

    def _options(self) -> Json:
        async def on_error(error: Exception) -> None:
            if self._is_connecting:
                raise error  # or nats-py 2.17 tries a server that refuses for two minutes, whatever it is told
            if not isinstance(error, errors.SlowConsumerError):
                self._fail(error)

        async def on_close() -> None:
            if not self._is_connecting:
                self._fail(self._client.last_error or ConnectionResetError("the connection was closed"))

        membership = self._membership
        try:
            path = membership.nkey or membership.creds
            if path:
                with open(path, "rb") as file:
                    public_key(next(line for line in file.read(2**16).split() if line.startswith(b"SU")))
            path = membership.ca
            tls = ssl.create_default_context(cafile=path or None)
        except (OSError, ValueError, StopIteration, nkeys.NkeysError):
            hint = "--nkey takes a user's seed, --creds a NATS credentials file, and --ca a PEM certificate."
            raise AxiOwlError("login_failed", f"{path} cannot be read, or is not that kind of file.", hint) from None
        return {
            "name": f"axiowl {self.name}",
            "inbox_prefix": inbox_of(self.name),
            "user_credentials": membership.creds or None,
            "nkeys_seed": membership.nkey or None,
            "tls": tls,
            "allow_reconnect": False,
            "connect_timeout": _SECONDS,
            "error_cb": on_error,
            "closed_cb": on_close,
        }

    def _fail(self, error: Exception) -> None:
        if not self._fault.done():
            self._fault.set_result(self._translate(error))

    async def _watch(self) -> None:
        raise await asyncio.shield(self._fault)

    def _queue(self, subject: str, data: bytes, reply: str) -> None:
        if not self._fault.done():
            self._unsent.append((subject, data, reply))
            self._unsent_bytes += len(data)
            self._posted.set()

    async def _write(self) -> None:
        while True:
            await self._posted.wait()
            self._posted.clear()
            unsent, self._unsent = self._unsent, []
            for subject, data, reply in unsent:
                await self._client.publish(subject, data, reply)
                self._unsent_bytes -= len(data)
            self._has_room.set()

    async def _on_answer(self, message: Msg) -> None:
        kind, node = message.subject.split(".")[-2:]
        if (message.headers or {}).get("Status") == "503":
            off = AxiOwlError("node_unreachable", f"Node {node} is off.", "Its mail waits in the stream.")
            self.on_trouble(node, off if kind == "live" else self._unreachable("the stream does not answer"))
        elif kind == "kept" and message.data.startswith(b'{"error"'):
            self.on_trouble(node, self._refused(orjson.loads(message.data)["error"]))

    def _sender(self, message: Msg, kind: str) -> str:
        """A consumer can be made to deliver anywhere, but what it delivers keeps the subject that it was sent to."""
        prefix, _, node = message.subject.rpartition(".")
        return node if prefix == f"{kind}.{self.name}" and is_member_name(node) else ""

    def _refused(self, error: Json) -> AxiOwlError:
        if error.get("err_code") in _NOT_ENABLED:
            return self._no_jetstream()
        return self._unreachable(f"JetStream says: {error.get('description')}")

    def _no_jetstream(self) -> AxiOwlError:
        hint = "Start it with JetStream (`nats-server -js`), and enable JetStream for this account."
        return AxiOwlError("no_jetstream", f"{self._server} has no JetStream.", hint)

    def _unreachable(self, why: str) -> AxiOwlError:
        text = f"The fleet's server {self._server} cannot be used: {one_line(why, 300)}."
        return AxiOwlError("node_unreachable", text, "Check its address, and that it is running.")

    def _translate(self, error: BaseException) -> AxiOwlError:
        words, server = one_line(str(error).removeprefix("nats: "), 300).strip("'"), self._server
        if isinstance(error, AxiOwlError):
            return error
        if isinstance(error, errors.SecureConnWantedError | ssl.SSLError):
            hint = (
                "Give a private authority's certificate with --ca. On a network that you trust, --no-tls does without."
            )
            return AxiOwlError("tls_failed", f"No TLS connection to {server} could be made: {words}.", hint)
        if "permissions violation" in words.lower():
            hint = (
                f"The credentials must be node {self.name}'s, and the administrator must have run `axiowl fleet init`."
            )
            return AxiOwlError("not_permitted", f"{server} says: {words}.", hint)
        if "authoriz" in words.lower() or "authentic" in words.lower():
            return AxiOwlError(
                "login_failed", f"{server} refused the credentials: {words}.", "Check --creds or --nkey."
            )
        return self._unreachable(words or "no answer in time")
