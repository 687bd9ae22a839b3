"""The peers, each at its fastest: hcom's `send --from --quiet`, and acknowledged publishes to NATS JetStream."""

import asyncio
import contextlib
import itertools
import json
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import nats

from bench.measure import Run, seconds
from tests.rig import programs
from tests.rig.home import until


def _install_hcom(folder):
    programs.run_installer(sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder, "hcom==0.7.31")


programs.INSTALLERS["hcom"] = ("0.7.31", _install_hcom)


class Hcom:
    """A process per send, which is the only way that it sends."""

    def __init__(self, home, names):
        self._program, folder = programs.locate("hcom"), home.path / "hcom"
        (folder / ".tmp" / "flags").mkdir(parents=True)
        (folder / ".tmp" / "flags" / "update_check").touch()  # or it looks online for an update
        self._env = home.env | {"HCOM_DIR": str(folder)}
        for name in ["idler", *names]:
            self._run("start", "--as", name)

    def _run(self, *words):
        return subprocess.run([self._program, *words], env=self._env, capture_output=True, check=True).stdout

    def _listen(self, name, timeout):
        command = [self._program, "listen", "--name", name, "--json", "--timeout", str(timeout)]
        return subprocess.Popen(command, env=self._env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)

    def _send(self, name, body):
        return seconds(self._run, "send", f"@{name}", "--from", "ext", "--quiet", "--", body)

    @contextlib.contextmanager
    def _database_kept_open(self):
        """A third identity that listens spares each send a closing checkpoint."""
        with self._listen("idler", 600) as idler:
            time.sleep(0.1)
            yield
            idler.kill()

    def sends(self, names, body, count, senders):
        targets = list(itertools.islice(itertools.cycle(names), count))
        with self._database_kept_open(), ThreadPoolExecutor(senders) as pool:
            began = time.perf_counter()
            latencies = list(pool.map(lambda name: self._send(name, body), targets))
            run = Run.of(count, time.perf_counter() - began, latencies)
        for name in set(targets):
            left = targets.count(name)
            while left:
                lines = self._run("listen", "--name", name, "--json", "--timeout", "5").splitlines()
                assert lines and all(json.loads(line)["text"] == body for line in lines), "hcom lost mail"
                left -= len(lines)
        return run

    def to_waiting_reader(self, name, body, count):
        latencies = []
        with self._database_kept_open(), ThreadPoolExecutor(1) as pool:
            for _ in range(count):
                with self._listen(name, 5) as reader:
                    time.sleep(0.05)
                    began = time.perf_counter()
                    sending = pool.submit(self._send, name, body)
                    assert json.loads(reader.stdout.readline())["text"] == body
                    latencies.append(time.perf_counter() - began)
                    sending.result()
        return Run.of(count, sum(latencies), latencies)


class Nats:
    """File storage, which it does not sync before it acknowledges."""

    def __init__(self, home):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self._port = probe.getsockname()[1]
        words = ["-js", "-sd", home.path / "nats", "-a", "127.0.0.1", "-p", str(self._port)]
        subprocess.Popen([programs.locate("nats-server"), *words], env=home.env, stderr=subprocess.DEVNULL)
        until(self._listens)

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._port)) == 0

    async def publishes(self, names, body, count, in_flight):
        async with await nats.connect(f"nats://127.0.0.1:{self._port}") as connection:
            stream, data = connection.jetstream(), body.encode()
            await stream.add_stream(name="mail", subjects=["mail.*"], storage="file")
            run = await closed_loop([lambda name: stream.publish(f"mail.{name}", data)] * in_flight, names, count)
            assert (await stream.stream_info("mail")).state.messages == count
            await stream.delete_stream("mail")
        return run


async def closed_loop(senders, names, count):
    """Each sender sends its next as soon as its last is acknowledged."""
    targets, latencies = itertools.islice(itertools.cycle(names), count), []

    async def loop(send):
        for name in targets:
            began = time.perf_counter()
            await send(name)
            latencies.append(time.perf_counter() - began)

    began = time.perf_counter()
    await asyncio.gather(*map(loop, senders))
    return Run.of(count, time.perf_counter() - began, latencies)
