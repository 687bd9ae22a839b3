"""Real NATS servers on loopback: a cluster of three on the shipped config, or one with options of a test's own."""

import asyncio
import contextlib
import json
import ssl
import subprocess

import nats

from tests.rig import programs
from tests.rig.home import Home, until
from tests.rig.sshd import free_port, is_listening, open_gate


class Server:
    def __init__(self, folder, *arguments, env=None, port=None):
        self.port = port or free_port()
        self.url = f"nats://127.0.0.1:{self.port}"
        self._log = folder / f"nats-{self.port}.log"
        self._command = [programs.locate("nats-server"), "-a", "127.0.0.1", "-p", str(self.port), "-l", self._log]
        self._command += arguments
        self._folder, self._env = folder, env or {}
        self.start()

    def start(self):
        self._process = subprocess.Popen(self._command, cwd=self._folder, env=self._env, stdin=subprocess.DEVNULL)
        self.pid = self._process.pid
        until(lambda: is_listening(self.port), what=self._log.read_text)

    def close(self):
        self._process.kill()
        self._process.wait()


class Cluster:
    """Set up as the fleet's page says, with keys for these nodes."""

    def __init__(self, nodes):
        self.admin = Home()
        self.folder = self.admin.path / "fleet"
        self.servers = {}
        try:
            self._start(nodes)
        except BaseException:
            self.close()
            raise

    def _start(self, nodes):
        self.admin.run("fleet", "keys", self.folder, *nodes)
        self.ca = _certificates(self.folder)
        routes = [free_port() for _ in range(3)]
        for name, route in zip(("one", "two", "three"), routes, strict=True):
            port = free_port()
            env = {"NAME": name, "LISTEN": f"127.0.0.1:{port}", "CLUSTER_LISTEN": f"127.0.0.1:{route}"}
            env |= {"STORE": f'"{self.folder / name}"', "ROUTES": json.dumps([f"nats://127.0.0.1:{r}" for r in routes])}
            self.servers[name] = Server(self.folder, "-c", "nats-server.conf", env=env, port=port)
        self.urls = ",".join(server.url for server in self.servers.values())
        init = ("fleet", "init", self.urls, "--nkey", self.folder / "admin.seed", "--ca", self.ca)
        until(lambda: self.admin.run(*init, status=None).returncode == 0, 90, lambda: self.admin.run(*init))

    def flags(self, node):
        return self.urls, "--id", node, "--nkey", self.folder / f"{node}.nk", "--ca", self.ca

    def join(self, home, node):
        open_gate(home, node)
        home.run("node", "join", *self.flags(node))

    @contextlib.asynccontextmanager
    async def client(self, key="admin.seed", **options):
        tls = ssl.create_default_context(cafile=self.ca)
        client = await nats.connect(self.urls.split(","), nkeys_seed=str(self.folder / key), tls=tls, **options)
        try:
            yield client
        finally:
            await client.close()

    def api(self, subject):
        """One of JetStream's calls, as the administrator."""

        async def ask():
            async with self.client() as client:
                return json.loads((await client.request(f"$JS.API.{subject}", timeout=30)).data)

        return asyncio.run(ask())

    def close(self):
        for server in self.servers.values():
            server.close()
        self.admin.close()


def _certificates(folder):
    def openssl(name, *more):
        words = f"req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN={name}".split()
        files = ["-keyout", f"{name}.key", "-out", f"{name}.crt"]
        subprocess.run(["openssl", *words, *files, *more], cwd=folder, check=True, capture_output=True)

    openssl("ca", "-addext", "keyUsage=keyCertSign")
    leaf = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    openssl("server", "-CA", "ca.crt", "-CAkey", "ca.key", *leaf)
    return folder / "ca.crt"
