"""`send --batch`: a result line for each input line, in order, printed as soon as it is known."""

import asyncio
import codecs
import contextlib
import threading
from collections.abc import Iterator
from io import BufferedReader

from axiowl.cli import render
from axiowl.cli.progress import Progress
from axiowl.cli.shell import Shell
from axiowl.client.door import open_input
from axiowl.client.records import Receipt
from axiowl.errors import AxiOwlError
from axiowl.host import files
from axiowl.model import Json
from axiowl.wire import MAX_FRAME_BYTES
from axiowl.wire.frames import decode, too_large

_READ_BYTES = 2**17
_CHUNKS_AHEAD = 4
"""Sent and not yet answered: while one commits, the broker prepares the next."""

Line = tuple[int, Json | AxiOwlError]
Sending = asyncio.Task[list[Receipt | AxiOwlError]]


async def send_batch(shell: Shell, path: str, defaults: Json) -> int:
    """Returns the exit status of the first failure. After an interrupt, all that was sent is still reported."""
    name, file = "standard input" if path == "-" else path, open_input(path)
    loop = asyncio.get_running_loop()
    under_way: asyncio.Queue[tuple[list[Line], list[Sending]] | None] = asyncio.Queue()
    room, interrupted = threading.Semaphore(_CHUNKS_AHEAD), False

    def begin(chunk: list[Line] | None) -> None:
        if chunk is None or interrupted:
            under_way.put_nowait(None)
        else:
            messages = [defaults | line if defaults else line for _, line in chunk if isinstance(line, dict)]
            calls = [loop.create_task(shell.owl.send_chunk(each)) for each in shell.owl.chunks(messages)]
            under_way.put_nowait((chunk, calls))

    def read() -> None:
        """A daemon thread, since a read of standard input cannot be cancelled."""
        last = 0
        with contextlib.suppress(RuntimeError):  # the loop has closed
            try:
                for chunk in _chunks(file):
                    room.acquire()
                    loop.call_soon_threadsafe(begin, chunk)
                    last = chunk[-1][0]
            except OSError as error:
                cut = AxiOwlError("bad_file", f"{error.strerror}.", "Nothing from this line on was sent.")
                loop.call_soon_threadsafe(begin, list[Line]([(last + 1, cut)]))
            finally:
                loop.call_soon_threadsafe(begin, None)

    async def report() -> int:
        status = total = refused = 0
        with Progress(shell) as progress:
            while entry := await under_way.get():
                answers = iter([answer for call in entry[1] for answer in await call])
                room.release()
                results: list[Json] = []
                for number, line in entry[0]:
                    result = line if isinstance(line, AxiOwlError) else next(answers)
                    if isinstance(result, AxiOwlError):
                        status, refused = status or result.exit_status, refused + 1
                        error = result.as_json() | {"message": f"{name}, line {number}: {result.message}"}
                        results.append({"line": number, "error": error})
                    else:
                        results.append(dict(result.as_dict(), line=number))
                total += len(results)
                progress.clear()
                shell.report(results, _plain)
                progress.show(f"{total - refused:,} accepted, {refused:,} refused")
        return status

    threading.Thread(target=read, daemon=True).start()
    reporting = loop.create_task(report())
    try:
        return await asyncio.shield(reporting)
    except asyncio.CancelledError:
        interrupted = True
        begin(None)
        await reporting
        shell.warn("Interrupted. Every line that was sent has its result; no later line was sent.")
        raise


def _plain(result: Json) -> str:
    if error := result.get("error"):
        return f"refused  {error['code']}: {error['message']} {error['hint']}"
    return f"{result['message_id']}  {result['state']}  {render.target(result)}{'  duplicate' * result['duplicate']}"


def _chunks(file: BufferedReader) -> Iterator[list[Line]]:
    """Whatever whole lines each read gives, so that a slow writer gets its results as it goes."""
    data = file.read(2) if file.peek(1)[:1] in (b"\xff", b"\xfe") else file.read1(_READ_BYTES)
    # Bytes that are not text become lone surrogates, so that only their own line is refused.
    encoding = files.encoding_of(data)
    decoder = codecs.getincrementaldecoder(encoding)("surrogatepass" if encoding == "utf-16" else "surrogateescape")
    number, partial, size = 0, list[str](), 0
    while True:
        try:
            *ended, rest = (decoder.decode(data, final=not data) + ("" if data else "\n")).split("\n")
        except UnicodeError:
            yield [(number + 1, _not_text())]
            return
        chunk: list[Line] = []
        for text in ended:
            number += 1
            if size > MAX_FRAME_BYTES:
                chunk.append((number, too_large()))
            elif line := ("".join(partial) + text).strip():
                chunk.append((number, _parse(line)))
            partial, size = [], 0
        if (size := size + len(rest)) <= MAX_FRAME_BYTES:
            partial.append(rest)
        if chunk:
            yield chunk
        if not data:
            return
        data = file.read1(_READ_BYTES)


def _parse(line: str) -> Json | AxiOwlError:
    try:
        return decode(line.encode())
    except UnicodeEncodeError:
        return _not_text()
    except AxiOwlError as error:
        return _not_text() if "surrogate" in error.message else error


def _not_text() -> AxiOwlError:
    return AxiOwlError("bad_encoding", "This is not UTF-8 text.", "Save it as UTF-8.")
