"""A set of runner processes, one a rank: starts them, asks them, and ends them."""

import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from ruby_parity.reading import documents
from ruby_parity.reading.documents import Json
from ruby_parity.reading.errors import HarnessError
from ruby_parity.running import backends

Command = tuple[str, ...]

MAX_REPLY_MIB = 4
_MIN_START_SECONDS = 30
_LOG_EDGE = 1200
_METAL_SETTINGS = {
    # By default, M5 chips round the inputs of a float32 product to TF32.
    "MLX_ENABLE_TF32": "0",
    # With this on, a rank waits for its peers by spinning on the GPU that they all share.
    "MLX_METAL_FAST_SYNCH": "0",
}


class RunnerPool:
    """Runner processes that share one group. `close` must follow, whatever happens."""

    def __init__(self, commands: Sequence[Command], backend: str, timeout: float) -> None:
        self._commands, self._backend, self._timeout = commands, backend, timeout
        self._cleanup = ExitStack()
        self._mailbox = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()))
        self._processes: list[subprocess.Popen[bytes]] = []
        self.requests_sent = 0

    def start(self, device: str) -> dict[str, Json]:
        """Starts the runners, and returns the first one's description of itself.

        Raises:
            HarnessError: One did not start, or is not on `device` or in the group.
        """
        ranks = len(self._commands)
        arguments = [str(self._mailbox), device, str(ranks), str(os.getpid())]
        commands = [[*command, *arguments] for command in self._commands]
        for launch in backends.launches(self._backend, commands, self._mailbox):
            self._spawn(*launch)
        greetings = self._collect(max(self._timeout, _MIN_START_SECONDS))
        for greeting in greetings:
            if "error" in greeting:
                raise HarnessError(f"its runner did not start: {greeting['message']}")
            if greeting.pop("ranks") != ranks:
                raise HarnessError(f"its {ranks} ranks did not join up over {self._backend}")
            if device == "gpu" and greeting["device"] != "metal":
                raise HarnessError("it is not on Metal; use an Apple-silicon Mac or --device cpu")
        return greetings[0]

    def ask(self, requests: Sequence[Json]) -> list[dict[str, Json]]:
        """Sends each rank its request. A rank that crashes or hangs gets an error as its reply."""
        self.requests_sent += 1
        for rank, request in enumerate(requests):
            path = self._mailbox / f"{self.requests_sent}.{rank}.request"
            documents.write_text(path, json.dumps(request))
        return self._collect(self._timeout)

    def close(self) -> None:
        """Ends every process and removes the mailbox."""
        self._cleanup.close()

    def _spawn(self, command: list[str], environment: dict[str, str]) -> None:
        with (self._mailbox / f"{len(self._processes)}.log").open("wb") as log:
            try:
                process = subprocess.Popen(
                    command,
                    env={**environment, **_METAL_SETTINGS},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            except OSError as error:
                raise HarnessError(f"cannot start {command[0]} ({error.strerror})") from None
        self._cleanup.callback(self._end, process)
        self._processes.append(process)

    def _end(self, process: subprocess.Popen[bytes]) -> None:
        try:
            if self._backend == "mpi":  # Only mpirun knows its ranks, so it has to end them.
                process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(10)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)  # A gem that waits ignores SIGTERM.
            process.wait()

    def _collect(self, timeout: float) -> list[dict[str, Json]]:
        paths = [
            self._mailbox / f"{self.requests_sent}.{r}.reply" for r in range(len(self._commands))
        ]
        deadline = time.monotonic() + timeout
        while not all(path.exists() for path in paths):
            status = next((p.returncode for p in self._processes if p.poll() is not None), None)
            if status is not None:
                return self._replies_or_error(
                    paths, "crash", f"a runner ended with status {status}"
                )
            if time.monotonic() > deadline:
                return self._replies_or_error(
                    paths, "hang", f"no answer in {timeout:g} s (see --timeout)"
                )
            time.sleep(0.002)
        return [_reply(path) for path in paths]

    def _replies_or_error(self, paths: list[Path], error: str, cause: str) -> list[dict[str, Json]]:
        logs = [_excerpt(log) for log in sorted(self._mailbox.glob("*.log"))]
        message = "\n".join([cause, *filter(None, dict.fromkeys(logs))])
        return [_reply(p) if p.exists() else {"error": error, "message": message} for p in paths]


def _reply(path: Path) -> dict[str, Json]:
    if path.stat().st_size > MAX_REPLY_MIB * 2**20:
        return {"error": "crash", "message": f"the result is over {MAX_REPLY_MIB} MiB; return less"}
    reply: dict[str, Json] = json.loads(path.read_bytes())
    return reply


def _excerpt(log: Path) -> str:
    """Keeps both ends of a long log: Ruby states a crash first, and Python states it last."""
    text = log.read_text(errors="replace").strip()
    return text if len(text) <= 2 * _LOG_EDGE else f"{text[:_LOG_EDGE]}\n...\n{text[-_LOG_EDGE:]}"
