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
from axiowl.errors import AxiOwlError
from axiowl.host import files
from axiowl.model import Json
from axiowl.wire import MAX_FRAME_BYTES
from axiowl.wire.frames import decode, too_large

_READ_BYTES = 2**17
_CHUNKS_AHEAD = 2

Line = tuple[int, Json | AxiOwlError]


async def send_batch(shell: Shell, path: str, defaults: Json) -> int:
    """Returns the exit status of the first failure."""
    name, file = "standard input" if path == "-" else path, open_input(path)
    chunks: asyncio.Queue[list[Line] | None] = asyncio.Queue(_CHUNKS_AHEAD)
    loop = asyncio.get_running_loop()

    def read() -> None:
        """A daemon thread, since a read of standard input cannot be cancelled."""
        with contextlib.suppress(RuntimeError, asyncio.CancelledError):
            last = 0
            try:
                for chunk in _chunks(file):
                    asyncio.run_coroutine_threadsafe(chunks.put(chunk), loop).result()
                    last = chunk[-1][0]
            except OSError as error:
                cut = AxiOwlError("bad_file", f"{error.strerror}.", "Nothing from this line on was sent.")
                asyncio.run_coroutine_threadsafe(chunks.put([(last + 1, cut)]), loop).result()
            finally:
                asyncio.run_coroutine_threadsafe(chunks.put(None), loop).result()

    threading.Thread(target=read, daemon=True).start()
    status = sent = refused = 0
    with Progress(shell) as progress:
        while (chunk := await chunks.get()) is not None:
            messages = [defaults | line if defaults else line for _, line in chunk if isinstance(line, dict)]
            answers = iter(await shell.owl.send_many(messages))
            results: list[Json] = []
            for number, line in chunk:
                result = line if isinstance(line, AxiOwlError) else next(answers)
                if isinstance(result, AxiOwlError):
                    status, refused = status or result.exit_status, refused + 1
                    error = result.as_json() | {"message": f"{name}, line {number}: {result.message}"}
                    results.append({"line": number, "error": error})
                else:
                    sent += 1
                    results.append(result.as_dict() | {"line": number})
            progress.clear()
            shell.report(results, _plain)
            progress.show(f"{sent:,} accepted, {refused:,} refused")
    return status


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
