"""Finds the real gem."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from ruby_parity.reading.errors import HarnessError
from ruby_parity.running.pool import Command

OLDEST_RUBY = (3, 1)

_RUNNER = str(Path(__file__).parent / "runners" / "runner.rb")
_ABSENT = 3
# RubyGems hides a gem whose extension is missing, so look for its specification too.
_PROBE = f"""
specs = Gem.path.flat_map {{ |dir| Dir.glob("specifications/mlx-[0-9]*", base: dir) }}
exit(specs.empty? && Gem.find_files("mlx.rb").empty? ? {_ABSENT} : 0)
"""


def find(mode: str) -> Command | None:
    """Returns the Ruby runner's command, or None if the recordings are to be used.

    A gem counts as present whether or not it loads, so that a broken one stops the run.
    A Ruby that is too old counts as no gem, and is reported on stderr.

    Args:
        mode: `auto`, `live` or `recorded`.
    """
    if mode == "recorded":
        return None
    if complaint := _too_old():
        if mode == "live":
            raise HarnessError(f"{complaint}, or use --gem recorded")
        print(f"ruby_parity: {complaint}. Until then, the recordings are used.", file=sys.stderr)
        return None
    ruby = _from_folder() or _bundled() or _installed()
    if ruby is None and mode == "live":
        raise HarnessError(
            "the gem `mlx` is not installed; run `bundle install`, or set MLX_RUBY_LIB to the "
            "lib folder of a built copy, or use --gem recorded"
        )
    return (*ruby, _RUNNER) if ruby else None


def _too_old() -> str | None:
    """Words the complaint if Ruby is too old to parse the gem or the runner, as macOS's own is."""
    path = shutil.which("ruby")
    version = re.match(r"ruby (\d+)\.(\d+)\S*", _run("ruby", "--version").stdout) if path else None
    if not version or (int(version[1]), int(version[2])) >= OLDEST_RUBY:
        return None
    return (
        f"the gem needs Ruby {OLDEST_RUBY[0]}.{OLDEST_RUBY[1]} or later, but {path} is "
        f"{version[0]}; put a newer one first on PATH (on a Mac: brew install ruby)"
    )


def _from_folder() -> Command | None:
    folder = os.environ.get("MLX_RUBY_LIB")
    if not folder:
        return None
    if not Path(folder, "mlx.rb").is_file():
        raise HarnessError(f"MLX_RUBY_LIB={folder} holds no mlx.rb; name the gem's lib folder")
    return ("ruby", "-I", folder)


def _bundled() -> Command | None:
    if not (Path("Gemfile.lock").is_file() and shutil.which("bundle")):
        return None
    found = _run("bundle", "info", "mlx", "--path").returncode == 0
    return ("bundle", "exec", "ruby") if found else None


def _installed() -> Command | None:
    if not shutil.which("ruby"):
        return None
    probe = _run("ruby", "-e", _PROBE)
    if probe.returncode not in (0, _ABSENT):
        raise HarnessError(f"ruby fails; repair it or use --gem recorded:\n{probe.stderr.strip()}")
    return ("ruby",) if probe.returncode == 0 else None


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=60
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise HarnessError(f"{command[0]} fails ({error}); use --gem recorded") from None
