"""The studio's socket for a whole file: it takes the file, has it run, and gives the results back.

Each side sends a piece only when the other has asked for `more`, so neither can be flooded. All
that a file leaves on disk goes when its socket does.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import json
import logging
import os
import shutil
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import BrokenExecutor
from pathlib import Path
from typing import Any, TypeVar

from loky.backend import resource_tracker  # type: ignore[import-untyped]
from starlette.websockets import WebSocket

from hopline.engine.processes import WorkerProcess
from hopline.errors import HoplineError
from hopline.media.formats import FORMATS
from hopline.serve import comparison, file_job, limits, messages
from hopline.serve.connection import GONE, refuse
from hopline.serve.refusals import Close, Refusal
from hopline.serve.service import Service
from hopline.threads import allowed_cores

log = logging.getLogger("hopline")
Result = TypeVar("Result")
_PROGRESS_SECONDS = 0.2


def _out_of_turn() -> Refusal:
    return Refusal(Close.REFUSED, "bad_request", "a message came that was not asked for.")


def _failure(error: Exception) -> Refusal:
    log.warning("A file failed: %s", error)
    cause = f": {error.strerror}" if isinstance(error, OSError) and error.strerror else ""
    return Refusal(Close.FAILED, "failed", f"the server failed on this file{cause}. See its log.")


def threads_for_file(most: int | None, has_streams: bool) -> int:
    """`most` is the server's own option. Live streams keep the cores that they step on."""
    spare = max(allowed_cores() - ((most or 1) if has_streams else 0), 1)
    return min(most or spare, spare)


class _Workplace:
    """A folder and a process for one file. A crash or a flood of work there harms no stream."""

    def __init__(self) -> None:
        with contextlib.ExitStack() as undo:
            self.folder = Path(tempfile.mkdtemp(prefix="hopline-upload-"))
            undo.callback(self._remove_folder)
            resource_tracker.register(str(self.folder), "folder")  # to go even if we are killed
            self.process = undo.enter_context(WorkerProcess())
            if hasattr(os, "nice"):
                self.process.submit(os.nice, limits.NICENESS)
            self.process.submit(file_job.prepare_process)
            self.close = undo.pop_all().close

    def _remove_folder(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        resource_tracker.unregister(str(self.folder), "folder")


class Uploads:
    """Takes one file at a time. A few more may wait their turn, with nothing sent yet."""

    def __init__(self, service: Service) -> None:
        self._service, self._turn, self._present = service, asyncio.Lock(), 0

    async def attend(self, socket: WebSocket) -> None:
        with contextlib.suppress(*GONE):
            await socket.accept()
            upload = _Upload(socket, self._service)
            tasks = [asyncio.create_task(x) for x in (self._serve(upload), upload.listen())]
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                done.pop().result()
            except Refusal as refusal:
                await refuse(socket, refusal)
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

    async def _serve(self, upload: _Upload) -> None:
        try:
            await upload.read_request()
            async with self._workplace(upload) as workplace:
                await upload.process(workplace)
        except Refusal:
            raise
        except HoplineError as error:
            raise Refusal(Close.BAD_DATA, "bad_data", str(error)) from None
        except (OSError, BrokenExecutor) as error:  # or they would pass for a client that has gone
            raise _failure(error) from None
        await upload.end()

    @contextlib.asynccontextmanager
    async def _workplace(self, upload: _Upload) -> AsyncIterator[_Workplace]:
        if self._present > limits.WAITING_FILES:
            raise Refusal(Close.TRY_LATER, "busy", "too many files are waiting. Try later.")
        self._present += 1
        try:
            if self._turn.locked():
                await upload.tell({"type": "waiting"})
            async with self._turn:
                upload.require_open()  # so that a drain starts no process for each waiting file
                # Opening and closing block, so they run on a thread, which cannot be cancelled.
                # The turn must not pass on until that thread has left no process and no folder.
                opening = asyncio.create_task(asyncio.to_thread(_Workplace))
                try:
                    yield await asyncio.shield(opening)
                finally:
                    await _to_the_end(asyncio.create_task(_close(opening)))
        finally:
            self._present -= 1


async def _close(opening: asyncio.Task[_Workplace]) -> None:
    await asyncio.to_thread((await opening).close)


async def _to_the_end(task: asyncio.Task[None]) -> None:
    """Waits for it even if we are cancelled meanwhile."""
    try:
        await asyncio.shield(task)
    finally:
        await task


class _Upload:
    """One file's conversation."""

    def __init__(self, socket: WebSocket, service: Service) -> None:
        self._socket, self._service = socket, service
        self._heard = asyncio.Queue[bytes | str](1)
        self._moved_at = 0.0

    async def listen(self) -> None:
        """Returns when the client has gone, which ends the work too."""
        while (message := await self._socket.receive())["type"] == "websocket.receive":
            if self._heard.full():
                raise _out_of_turn()
            self._heard.put_nowait(message.get("bytes") or message.get("text") or "")

    async def tell(self, message: dict[str, Any]) -> None:
        await self._socket.send_text(json.dumps(message))

    async def end(self) -> None:
        await self.tell({"type": "end"})
        await self._socket.close(Close.DONE)

    def require_open(self) -> None:
        if self._service.is_draining:
            raise Refusal(Close.TRY_LATER, "draining", "the server is shutting down.")

    async def _exchange(self, message: bytes | str | None) -> bytes | str:
        """Sends it, and waits for the client's answer."""
        self.require_open()
        try:
            async with asyncio.timeout(limits.PIECE_SECONDS):
                if message is not None:
                    key = "bytes" if isinstance(message, bytes) else "text"
                    await self._socket.send({"type": "websocket.send", key: message})
                return await self._heard.get()
        except TimeoutError:
            problem = f"the connection is too slow: no answer came for {limits.PIECE_SECONDS} s."
            raise Refusal(Close.REFUSED, "idle", problem) from None

    async def _keep_pace(self) -> None:
        """Pieces pass through the loop that serves the live streams, so they leave it room."""
        rate = limits.PIECES_BESIDE_STREAMS if self._service.streams else limits.PIECES_A_SECOND
        await asyncio.sleep(self._moved_at + 1 / rate - time.monotonic())
        self._moved_at = time.monotonic()

    async def read_request(self) -> None:
        if not isinstance(text := await self._exchange(None), str):
            raise _out_of_turn()
        request = messages.read_text(text, messages.FILE_FIELDS)
        self._size, most = request["bytes"], self._service.settings.file_bytes
        if self._size < 1:
            raise HoplineError("this file is empty.")
        if self._size > most:
            limit = f"files of up to {most >> 20} MiB" if most else "no files"
            problem = f"this server takes {limit}. Use `hopline run` for this one."
            raise Refusal(Close.TOO_LARGE, "too_large", problem)
        # Nothing else of the client's name for the file is used, and this only if we know it.
        self._suffix = suffix if (suffix := request["suffix"].lower()) in FORMATS else ""
        self._recipe = await self._service.recipe_with(request["set"])

    async def _receive(self, path: Path) -> None:
        with path.open("wb") as file:
            for start in range(0, self._size, limits.PIECE_BYTES):
                size = min(self._size - start, limits.PIECE_BYTES)
                await self._keep_pace()
                piece = await self._exchange(json.dumps({"type": "more", "bytes": size}))
                if not isinstance(piece, bytes) or len(piece) != size:
                    raise _out_of_turn()
                await asyncio.to_thread(file.write, piece)

    async def _send(self, role: str, path: Path | None) -> None:
        if path is None:
            return
        with path.open("rb") as file:
            while piece := await asyncio.to_thread(file.read, limits.PIECE_BYTES):
                await self._keep_pace()
                await self._exchange(piece)
        await self.tell({"type": "file", "role": role, "suffix": path.suffix})

    async def _work(
        self, place: _Workplace, stage: str, work: Callable[..., Result], *arguments: Any
    ) -> Result:
        """Runs it in the file's process, and tells the client how far it has come."""
        (progress := place.folder / file_job.PROGRESS).write_text("null")
        until, share = time.monotonic() + limits.WORK_MINUTES * 60, None
        job = place.process.submit(work, *arguments)
        finished, loop = asyncio.Event(), asyncio.get_running_loop()
        job.add_done_callback(lambda _: loop.call_soon_threadsafe(finished.set))
        while not job.done():
            self.require_open()
            if time.monotonic() > until:
                raise HoplineError(f"it takes over {limits.WORK_MINUTES} min. Use `hopline run`.")
            with contextlib.suppress(ValueError):  # it is being written just now
                share = json.loads(progress.read_text())
            await self.tell({"type": "progress", "stage": stage, "share": share})
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(finished.wait(), _PROGRESS_SECONDS)
        try:
            return job.result()
        except HoplineError:
            raise
        except Exception as error:
            raise _failure(error) from None

    async def process(self, place: _Workplace) -> None:
        upload = place.folder / f"upload{self._suffix}"
        await self._receive(upload)
        threads = threads_for_file(self._recipe.threads, bool(self._service.streams))
        recipe = dataclasses.replace(self._recipe, threads=threads)
        began = time.monotonic()
        outcome = await self._work(place, "run", file_job.run, recipe, upload)
        figures = {"seconds": outcome.seconds, "took": time.monotonic() - began}
        await self._send("result", outcome.result)
        await self._send("events", outcome.events)
        await self._send("captions", outcome.captions)
        warnings = [*outcome.warnings, *await asyncio.to_thread(self._service.own_files.warnings)]
        await self.tell({"type": "result", **figures, "warnings": warnings})
        made = await self._work(place, "comparison", comparison.make, upload, outcome)
        await self._send("comparison", made.media)
        await self._send("overview", made.overview)
        await self.tell({"type": "comparison", **made.layout})
