"""Dialling a node as `ssh` would, and running its relay. The only module that imports asyncssh."""

import contextlib
import os
from collections.abc import AsyncIterator
from typing import Any

import anyio
import asyncssh
from asyncssh.public_key import get_default_public_key_algs

from axiowl.errors import AxiOwlError
from axiowl.model import Json
from axiowl.registry.nodes import Node
from axiowl.relay import frames
from axiowl.relay.stream import Stream
from axiowl.text import one_line
from axiowl.wire.connection import Connection

_CONNECT_SECONDS, _LINGER_SECONDS = 20, 3
_UNREAD_BYTES = 128 * 2**20
_KNOWN_HOSTS = {
    "UserKnownHostsFile": ["~/.ssh/known_hosts", "~/.ssh/known_hosts2"],
    "GlobalKnownHostsFile": ["/etc/ssh/ssh_known_hosts", "/etc/ssh/ssh_known_hosts2"],
}
# asyncssh's first choice, ChaCha20, costs it several times as much for each packet.
_CIPHERS = "^aes128-gcm@openssh.com,aes256-gcm@openssh.com"


class _Session(Connection, asyncssh.SSHClientSession[bytes]):
    """An SSH channel has the methods of a transport, so the local connection's framing serves here too."""

    def __init__(self) -> None:
        super().__init__()
        self.complaints = b""
        self.fault: AxiOwlError | None = None

    def connection_made(self, transport: Any) -> None:
        self.channel: asyncssh.SSHClientChannel[bytes] = transport
        super().connection_made(transport)

    def data_received(self, data: bytes, datatype: int | None = None) -> None:
        if datatype:
            self.complaints = (self.complaints + data)[-1000:]
        else:
            super().data_received(data)

    def eof_received(self) -> bool:
        return True  # the exit status follows

    def write(self, data: bytes = b"") -> None:
        with contextlib.suppress(OSError):
            super().write(data)
        if self.channel.get_write_buffer_size() > _UNREAD_BYTES:
            self.channel.abort()

    def refuse(self, error: AxiOwlError) -> None:
        self.fault = error
        super().refuse(error)

    def _steer(self) -> None:
        """The far end stops reading while it cannot write, so this end must not."""
        self.channel.pause_reading() if self._held else self.channel.resume_reading()


class _Client(asyncssh.SSHClient):
    """Decides on the host key. A pinned fingerprint is the only key allowed; else the user's known_hosts rules."""

    def __init__(self, pinned: str, known: asyncssh.SSHKnownHosts) -> None:
        self.pinned, self._known = pinned, known
        self.is_known = bool(pinned)
        self.is_reached = False
        self.refused: list[asyncssh.SSHKey] = []

    def connection_made(self, conn: asyncssh.SSHClientConnection) -> None:
        self.is_reached = True

    def known_hosts(self, host: str, address: str, port: int | None) -> Any:
        if self.pinned:
            return [], [], []
        found = self._known.match(host, address, port)
        self.is_known = any(found[:3])
        return found

    def validate_host_public_key(self, host: str, addr: str, port: int, key: asyncssh.SSHKey) -> bool:
        if key.get_fingerprint() == self.pinned:
            return True
        self.refused.append(key)
        return False


@contextlib.asynccontextmanager
async def dial(node: Node, agent: str, hello: Json) -> AsyncIterator[tuple[Stream, Json]]:
    """A stream to the node's broker, and that broker's hello. Each error's code says which step failed."""
    session = _Session()
    stream, command = Stream(session, dialled_in=False), command_of(node)
    connection = await _log_in(node, agent)
    try:
        try:
            with anyio.fail_after(_CONNECT_SECONDS):
                await connection.create_session(
                    lambda: session, command, encoding=None, request_pty=False, x11_forwarding=False
                )
        except (asyncssh.Error, OSError) as error:
            raise _no_program(node, _words(error)) from None
        stream.send([hello])
        yield stream, _greeting(node, session, await stream.first_line())
        if session.fault:
            raise session.fault
    finally:
        if session.fault:  # the server drops what it has not passed on when the connection ends, our reason with it
            with anyio.move_on_after(_LINGER_SECONDS, shield=True):
                await session.channel.wait_closed()
        connection.close()


def command_of(node: Node) -> str:
    command = node.command or "axiowl"
    return command if "relay-session" in command else f"{command} relay-session"


def _greeting(node: Node, session: _Session, line: bytes | None) -> Json:
    if line is None:
        said = session.complaints.decode(errors="replace").strip()
        status = session.channel.get_exit_status()
        if status is None and session.closed and not said:
            raise AxiOwlError("node_unreachable", f"Node {node.node_id} closed the connection.", "Try again.")
        raise session.fault or _no_program(
            node, said or ("it says nothing" if status is None else f"exit status {status}")
        )
    try:
        frame = frames.parse(line)
    except AxiOwlError:
        shown = one_line(line.partition(b'{"')[0][:200].decode(errors="replace"), 80)
        text = f"The login on node {node.node_id} prints text before the relay starts: {shown!r}."
        hint = "Make its shell's start-up files print nothing when there is no terminal, as scp and rsync need too."
        raise AxiOwlError("unexpected_output", text, hint) from None
    if "error" in frame:
        raise frames.error_in(frame["error"], node.node_id)
    return frames.read_hello(frame)


async def _log_in(node: Node, agent: str) -> asyncssh.SSHClientConnection:
    where = f"{node.host}:{node.port}" if node.port else node.host
    try:
        options, known = await anyio.to_thread.run_sync(_options, node, agent)
    except (OSError, ValueError) as error:
        text = f"The key, ssh config or known_hosts for {where} cannot be used: {_words(error)}."
        raise AxiOwlError("login_failed", text, "Check that `ssh` can log in with them.") from None
    client = _Client(node.host_key, known)
    options |= {"client_factory": lambda: client, "known_hosts": client.known_hosts}
    while True:
        refused = len(client.refused)
        try:
            with anyio.fail_after(_CONNECT_SECONDS):
                return await asyncssh.connect(**options)
        except (asyncssh.Error, OSError, ValueError) as error:
            if not client.pinned or len(client.refused) == refused:
                raise _failure(node, where, client, error) from None
            # A host has a key of each type, and a fingerprint does not say which type it is of.
            seen = {algorithm for key in client.refused for algorithm in key.sig_algorithms}
            options["server_host_key_algs"] = [a.decode() for a in get_default_public_key_algs() if a not in seen]


def _options(node: Node, agent: str) -> tuple[Json, asyncssh.SSHKnownHosts]:
    options: Json = {"host": node.host, "port": node.port or (), "username": node.ssh_user or ()}
    options |= {"agent_forwarding": False, "password_auth": False, "kbdint_auth": False, "x509_trusted_certs": None}
    if node.key_path:
        # A key with a passphrase is passed over, for the agent to supply.
        options |= {"client_keys": [os.path.expanduser(node.key_path)], "ignore_encrypted": True}
    path = os.path.expanduser("~/.ssh/config")
    config = asyncssh.SSHClientConnectionOptions(config=[path] if os.path.isfile(path) else None, **options).config
    if agent and config.get("IdentityAgent", ()) == ():
        options["agent_path"] = agent
    if not config.get("Ciphers"):
        options["encryption_algs"] = _CIPHERS
    # Read here, since asyncssh takes `UserKnownHostsFile none` to mean that any key will do.
    paths: list[Any] = [config.get(name, default) for name, default in _KNOWN_HOSTS.items()]
    files = [os.path.expanduser(each) for listed in paths for each in listed or ()]
    return options, asyncssh.read_known_hosts([each for each in files if os.path.isfile(each)])


def _failure(node: Node, where: str, client: _Client, error: Exception) -> AxiOwlError:
    fingerprint = client.refused[0].get_fingerprint() if client.refused else ""
    accept = f"`axiowl node verify --id {node.node_id} --host-key {fingerprint or 'SHA256:...'}`"
    is_about_key = isinstance(error, asyncssh.HostKeyNotVerifiable) or (
        isinstance(error, asyncssh.KeyExchangeFailed) and "host key" in error.reason
    )
    if client.is_reached and client.is_known and (is_about_key or fingerprint):
        text = f"The host key of {where} is not the one on record" + (
            f": it is now {fingerprint}." if fingerprint else "."
        )
        hint = "Someone may be in between. If you know that the key was replaced, update known_hosts or `--host-key`."
        return AxiOwlError("host_key_changed", text, hint)
    if fingerprint:
        text = f"The host key of {where} is not known. It is {fingerprint} ({client.refused[0].get_algorithm()})."
        hint = f"If `ssh-keygen -lf` on that machine's /etc/ssh/ssh_host_*.pub shows the same, run {accept}."
        return AxiOwlError("host_key_unknown", text, hint, fingerprint=fingerprint)
    if is_about_key:
        text = f"A host key on the way to {where} is not trusted: {_words(error)}."
        return AxiOwlError("host_key_unknown", text, "Log in to the jump host once with `ssh`.")
    if isinstance(error, asyncssh.PermissionDenied):
        hint = (
            "Check the user and the key. A key with a passphrase must be in the agent: `ssh-add`, then `node verify`."
        )
        return AxiOwlError("login_failed", f"{where} refused the login: {_words(error)}.", hint)
    return AxiOwlError(
        "node_unreachable", f"{where} cannot be reached: {_words(error)}.", "Check that `ssh` reaches it."
    )


def _no_program(node: Node, why: str) -> AxiOwlError:
    text = f"`{command_of(node)}` did not start on node {node.node_id}: {one_line(why, 300)}."
    hint = f"Install AxiOwl there, or give its full path: `axiowl node add --id {node.node_id} --command PATH`."
    return AxiOwlError("remote_program_missing", text, hint)


def _words(error: Exception) -> str:
    return one_line(str(error), 300).rstrip(".") or "no answer in time"
