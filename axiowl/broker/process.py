"""The broker's life: lock, recover, listen, drain. The lock, held until it exits, makes it the only writer."""

import asyncio
import contextlib
import gc
import logging
import logging.handlers
import os
import signal
import sys
import threading
from collections.abc import Callable

import anyio
import filelock

from axiowl import __version__
from axiowl.broker import housekeeping
from axiowl.broker.fault_log import FaultFormatter
from axiowl.broker.listener import listening
from axiowl.errors import AxiOwlError
from axiowl.evidence.appender import mend_logs
from axiowl.host import files
from axiowl.host.config import Config
from axiowl.host.paths import StateRoot
from axiowl.host.tasks import Tasks
from axiowl.outbox.commit import open_outbox
from axiowl.outbox.lines import EVENTS
from axiowl.pipeline.graph import own_fault
from axiowl.service.core import Core

_DRAIN_SECONDS = 5
_EXIT_SECONDS = 12
"""After this a stopping broker just exits, as safely as in a crash. A call stuck in a thread would keep its lock."""
_SWITCH_SECONDS = 0.0005
"""How soon a thread gets the interpreter: a loop that never idles would starve the database thread for 5 ms a step."""


def run(on_ready: Callable[[], None]) -> None:
    """Serve until asked to stop. Raises what keeps it from starting, `broker_running` included."""
    root = StateRoot()
    try:
        root.create()
        lock = filelock.FileLock(root.lock, blocking=False, thread_local=False, fallback_to_soft=False)
        with lock:
            _prepare_process(root)
            anyio.run(_serve, root, on_ready)
    except filelock.Timeout:
        hint = "`axiowl broker stop` stops it."
        raise AxiOwlError("broker_running", f"A broker already owns {root.path}.", hint) from None
    except Exception as error:
        cause: BaseException = error
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
        if isinstance(cause, OSError):
            raise files.cannot_write(cause.filename or root.path, cause) from error
        raise cause if isinstance(cause, AxiOwlError) else own_fault(error) from None


def _prepare_process(root: StateRoot) -> None:
    handler = logging.handlers.RotatingFileHandler(root.broker_log, "a", 2**22, 1, "utf-8", errors="backslashreplace")
    handler.setFormatter(FaultFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.raiseExceptions = False
    for folder in ("registry", "run"):
        files.sweep(root.join(folder))
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.set_threshold(20_000, 20, 50)
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(10_240, hard % 2**62 or 10_240)), hard))


def _exit_after(seconds: float) -> None:
    timer = threading.Timer(seconds, os._exit, [1])
    timer.daemon = True
    timer.start()


async def _serve(root: StateRoot, on_ready: Callable[[], None]) -> None:
    config = Config(root.config)
    logged = mend_logs(root)
    async with open_outbox(root.database, config, logged) as outbox, anyio.create_task_group() as storage:
        storage.start_soon(outbox.run)
        async with anyio.create_task_group() as work:
            core = Core(root, config, outbox, logged, Tasks(work))
            storage.start_soon(core.appender.run)
            work.start_soon(core.pipeline.run)
            outbox.record(EVENTS, "broker_started", {"pid": os.getpid(), "version": __version__})
            await housekeeping.load_registry(core)
            await core.dispatcher.recover()
            loop = asyncio.get_running_loop()
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda *_: loop.call_soon_threadsafe(core.stopping.set))
            async with listening(core):
                on_ready()
                housekeeping.start(core)
                await core.stopping.wait()
                _exit_after(_EXIT_SECONDS)
                with anyio.move_on_after(_DRAIN_SECONDS):
                    await core.dispatcher.drain()
            work.cancel_scope.cancel()
        if not outbox.is_gone:
            with anyio.move_on_after(_DRAIN_SECONDS), contextlib.suppress(AxiOwlError):
                await outbox.write(lambda txn: txn.record(EVENTS, "broker_stopped", {"pid": os.getpid()}))
                await core.appender.flush(sync=True)
        storage.cancel_scope.cancel()
