"""Starting ranks on this machine, joined by loopback or by a link of limited speed."""

import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ruby_parity.running.backends import launches

_TIME_LIMIT = 900
_ROOT = Path(__file__).parents[1]


def run_ring(command: list[str], size: int = 2, hosts: list[tuple[str, str]] | None = None) -> Any:
    """Run ``command`` as a ring, and give the JSON that rank 0 prints.

    Args:
        command: The program of each rank.
        size: The number of ranks.
        hosts: A network namespace and an address for each rank; by default loopback.
    """
    with tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup:
        prefixes = [["ip", "netns", "exec", name] for name, _ in hosts] if hosts else [[]] * size
        starts = launches("ring", [prefix + command for prefix in prefixes], Path(folder))
        if hosts:
            hostfile = Path(starts[0][1]["MLX_HOSTFILE"])
            hostfile.write_text(json.dumps([[f"{address}:29500"] for _, address in hosts]))
        ranks = []
        for arguments, environment in starts:
            # Ranks that share MLX's cache of CPU kernels can load one that is half written.
            environment["TMPDIR"] = tempfile.mkdtemp(dir=folder)
            rank = subprocess.Popen(arguments, env=environment, cwd=_ROOT, stdout=subprocess.PIPE)
            ranks.append(cleanup.enter_context(rank))
            cleanup.callback(rank.kill)
        outputs = [rank.communicate(timeout=_TIME_LIMIT)[0] for rank in ranks]
        if any(rank.returncode for rank in ranks):
            raise RuntimeError(f"A rank of {' '.join(command)} failed; its message is above.")
        return json.loads(outputs[0])


def can_shape() -> bool:
    """Tell whether :func:`shaped_link` can work here."""
    return os.geteuid() == 0 and all(map(shutil.which, ("ip", "tc")))


@contextmanager
def shaped_link(rate: str) -> Iterator[list[tuple[str, str]]]:
    """Make two private network namespaces, joined only to each other, at ``rate`` each way."""
    hosts = [(f"mlx-bench-{os.getpid()}-{i}", f"10.77.0.{i + 1}") for i in range(2)]
    with ExitStack() as cleanup:
        for name, _ in hosts:
            _run(f"ip netns add {name}")
            cleanup.callback(_run, f"ip netns delete {name}")
        _run(f"ip -n {hosts[0][0]} link add wire type veth peer name wire netns {hosts[1][0]}")
        for name, address in hosts:
            _run(f"ip -n {name} address add {address}/24 dev wire")
            _run(f"ip -n {name} link set wire up")
            _run(f"tc -n {name} qdisc add dev wire root tbf rate {rate} burst 512kb latency 50ms")
        yield hosts


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True, timeout=30)
