"""The commands and environments that join runner processes into a group, on loopback only."""

import json
import os
import shutil
import socket
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from ctypes.util import find_library
from functools import cache
from pathlib import Path

Launch = tuple[list[str], dict[str, str]]

# A group that the harness itself was started in must not reach its runners.
_INHERITED = ("MLX_HOSTFILE", "MLX_RANK", "OMPI_COMM_WORLD_RANK")
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_MPI_ENVIRONMENT = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,tcp",
    "OMPI_MCA_btl_tcp_if_include": _LOOPBACK,
    "OMPI_MCA_oob_tcp_if_include": _LOOPBACK,
}


def launches(backend: str, commands: Sequence[list[str]], folder: Path) -> list[Launch]:
    """Returns the processes to start, given one command a rank."""
    environment = {key: value for key, value in os.environ.items() if key not in _INHERITED}
    if backend == "mpi":
        mpirun = ["mpirun", "--oversubscribe", "-n", str(len(commands)), *commands[0]]
        library = {"MLX_MPI_LIBNAME": mpi_library() or ""}
        return [(mpirun, {**environment, **_MPI_ENVIRONMENT, **library})]
    if backend == "ring" and len(commands) == 1:
        return [(commands[0], environment)]
    hostfile = folder / "hosts.json"
    if backend == "ring":  # The broken backend is a ring whose host file is missing.
        hostfile.write_text(json.dumps([[f"127.0.0.1:{p}"] for p in _free_ports(len(commands))]))
    return [
        (command, {**environment, "MLX_HOSTFILE": str(hostfile), "MLX_RANK": str(rank)})
        for rank, command in enumerate(commands)
    ]


@cache
def mpi_library() -> str | None:
    """Names the MPI library for MLX to load, or returns None where MPI is absent."""
    mpirun = shutil.which("mpirun")
    if not mpirun:
        return None
    return os.environ.get("MLX_MPI_LIBNAME") or _library_beside(mpirun) or find_library("mpi")


def _library_beside(mpirun: str) -> str | None:
    """Finds an Open MPI with a prefix of its own, such as Homebrew's, which the loader misses."""
    prefix = Path(mpirun).resolve().parent.parent
    if not (prefix / "bin" / "ompi_info").exists():  # MLX works with no other MPI.
        return None
    libraries = (prefix / "lib" / name for name in ("libmpi.dylib", "libmpi.so"))
    return next((str(library) for library in libraries if library.exists()), None)


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for listener in sockets:
            listener.bind(("127.0.0.1", 0))
        return [listener.getsockname()[1] for listener in sockets]
