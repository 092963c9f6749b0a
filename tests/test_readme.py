"""Every command that the README shows works, here on less data and with nothing to install."""

import re
import shlex
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from scripts import ROOT, SMOL_LM, environment

from mlx_nn_utils.commands import check, cli

pytestmark = pytest.mark.slow

TEXT = (ROOT / "README.md").read_text()
BLOCKS = "".join(re.findall(r"^```sh\n(.*?)^```", TEXT, re.M | re.S)).replace("\\\n", "")
COMMANDS = [shlex.split(line, comments=True) for line in BLOCKS.splitlines()]
COMMANDS += map(shlex.split, re.findall(r"`((?:bin/|rake )[^`]+)`", TEXT))


def run_script(words, tmp_path):
    """Run a script of the checkout in an environment that stands for this one."""
    venv = tmp_path / "venv"
    (venv / "bin").mkdir(parents=True)
    (venv / "bin/python").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    (venv / "bin/python").chmod(0o755)
    for extra in ("core", "lora", "test", "bench"):
        shutil.copy(ROOT / "pyproject.toml", venv / f"installed-{extra}")
    variables = environment() | {"VENV": str(venv)}
    ended = subprocess.run(words, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


def check_demo(words, tmp_path, request):
    """Two blocks stand for the model, so it only shows that training and judging work."""
    less = "--iters 4 --steps-per-report 2 --num-layers 2 --learning-rate 1e-3"
    places = "--model", request.getfixturevalue("two_blocks"), "--adapter-path", tmp_path / "out"
    output = run_script([*words, *less.split(), *places], tmp_path)
    first, last = re.findall(r"val loss ([\d.]+)", output)
    assert float(last) < float(first)
    assert output.splitlines()[-2].split() == ["loss", first, last]
    assert "Expected: Ahoy! Paris, captain!" in output


def check_test(words, tmp_path, _):
    assert " passed" in run_script([*words, "-n", "0", "tests/test_trees.py"], tmp_path)


def check_help(words, tmp_path, _):
    assert "usage: " in run_script([*words, "--help"], tmp_path)


def check_rake(words, tmp_path, _):
    if not shutil.which("rake"):
        pytest.skip("rake is not installed")
    assert "usage: " in run_script([*words, "ARGS=--help"], tmp_path)


def check_pip(words, *_):
    """The extra has every package that the commands import."""
    pytest.importorskip("mlx_nn_utils.finetune")
    extra = re.fullmatch(r"pip install \.\[(\w+)\]", " ".join(words))[1]
    wanted, installed = ["mlx-nn-utils"], set()
    for name in wanted:
        installed.add(name)
        for text in metadata.requires(name) or ():
            need, extras = Requirement(text), {"extra": extra * (name == wanted[0])}
            if not need.marker or need.marker.evaluate(extras):
                wanted += {canonicalize_name(need.name)} - set(wanted)
    source = "".join(file.read_text() for file in ROOT.glob("mlx_nn_utils/**/*.py"))
    imported = set(re.findall(r"^ *(?:from (?=[\w.]+ import)|import )(\w+)", source, re.M))
    imported -= {*sys.stdlib_module_names, "datasets"}  # Only data on the hub needs that.
    packages = metadata.packages_distributions()
    assert [m for m in imported if installed.isdisjoint(map(canonicalize_name, packages[m]))] == []


def check_command(words, tmp_path, request):
    """Run it on a tiny model, and after a run if it needs one."""
    pytest.importorskip("mlx_nn_utils.finetune")
    patch = request.getfixturevalue("monkeypatch")
    patch.chdir(tmp_path)
    patch.setattr(check, "WORKLOADS", [])  # tests/commands has the whole check.
    Path("examples").symlink_to(ROOT / "examples")
    training = next(each for each in COMMANDS if each[:2] == ["mlx-nn-utils", "lora"])
    for command in [training] * (words[1] in ("eval", "export")) + [words]:
        command = [word.replace(SMOL_LM, request.getfixturevalue("small")()) for word in command]
        less = ["--num-layers", "2", *["--iters", "2"] * ("--iters" in command)]
        assert cli.main(command[1:] + less * (command[1] == "lora")) == 0


CHECKS = {"bin/demo": check_demo, "bin/test": check_test, "bin/parity": check_help}
CHECKS |= {"bin/bench": check_help, "rake": check_rake, "pip": check_pip}
CHECKS |= {"mlx-nn-utils": check_command}


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_a_command_works(words, tmp_path, request):
    CHECKS[words[0]](words, tmp_path, request)


def test_the_first_two_commands_need_no_set_up():
    assert COMMANDS[:2] == [["bin/demo"], ["bin/test"]]
