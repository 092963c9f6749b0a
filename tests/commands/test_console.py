"""What the commands show: a bar on a terminal, plain lines in a pipe, and text as text."""

import io
import sys

import pytest
from finetuning import ours, write

from mlx_nn_utils.commands.cli import main

events = pytest.importorskip("mlx_nn_utils.finetune").events


class Terminal(io.StringIO):
    encoding = "utf-8"

    def isatty(self):
        return True


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    return Terminal()


def test_a_terminal_shows_the_work_and_the_bar(flags, terminal, monkeypatch):
    monkeypatch.setattr(sys, "stdout", terminal)
    ours(*flags, "--steps-per-report", "1")
    shown = terminal.getvalue()
    for words in ("Loading the tokenizer", "Compiling", "epoch 2", "4/5, loss ", "s, 0:00:0"):
        assert words in shown
    assert "Iter 5: val loss" in shown


def test_a_pipe_gets_plain_lines(flags, capsys):
    ours(*flags)
    output = capsys.readouterr()
    assert output.out.replace("\n", "").isprintable()
    assert not output.err


def test_text_stays_text_on_a_terminal(terminal, monkeypatch):
    from mlx_nn_utils.commands.console import Console

    monkeypatch.setattr(sys, "stdout", terminal)
    console = Console()
    console(events.Noted("[red]a[/red] :smile: \x1b]0;title\x07\r\u202e"))
    console.close()
    assert r"[red]a[/red] :smile: \x1b]0;title\x07\r\u202e" in terminal.getvalue()


def test_a_dry_run_shows_any_text_under_an_ascii_locale(flags, monkeypatch):
    write("train", [{"text": "Café", "id": 1}])
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["lora", *flags, "--dry-run"]) == 0
    assert rb"af\xe9" in stream.buffer.getvalue()
    assert b"Ignored columns: id" in stream.buffer.getvalue()


def test_a_run_saves_after_its_output_is_closed(flags, monkeypatch):
    class Closed(io.StringIO):
        def write(self, text):
            raise BrokenPipeError

    monkeypatch.setattr(sys, "stdout", Closed())
    assert ours(*flags)
