"""Finding the gem. The fakes here only answer whether one is installed."""

import os
import shutil

import pytest

from ruby_parity.reading.errors import HarnessError
from ruby_parity.running import gem


@pytest.fixture(autouse=True)
def _no_gem_named(monkeypatch, tmp_path):
    monkeypatch.delenv("MLX_RUBY_LIB", raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def fake_tools(fp, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: name)
    fp.register(["ruby", "--version"], stdout="ruby 3.1.0p0 (2021-12-25)", occurrences=2)
    return fp


@pytest.fixture
def old_ruby(monkeypatch, tmp_path):
    """A Ruby that answers everything with the version that macOS ships, and a gem beside it."""
    (tmp_path / "ruby").write_text("#!/bin/sh\necho 'ruby 2.6.10p210 (2022-04-12)'\n")
    (tmp_path / "ruby").chmod(0o755)
    (tmp_path / "mlx.rb").touch()
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)


def test_without_ruby_auto_is_recorded_and_live_is_an_error(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert gem.find("auto") is None
    with pytest.raises(HarnessError, match=r"not installed.*bundle install"):
        gem.find("live")


@pytest.mark.usefixtures("old_ruby")
@pytest.mark.parametrize("folder", ["", "."])
@pytest.mark.parametrize(("mode", "status"), [("auto", 0), ("live", 2)])
def test_an_old_ruby_is_named_and_never_run(harness, copied, monkeypatch, folder, mode, status):
    monkeypatch.setenv("MLX_RUBY_LIB", folder)
    run = harness("--gem", mode, copied)
    assert run.returncode == status
    assert "needs Ruby 3.1 or later" in run.stderr
    assert "is ruby 2.6.10" in run.stderr
    assert ("PARITY against the RECORDED gem" in run.stdout) == (mode == "auto")


def test_an_installed_gem_is_used_and_an_absent_one_is_not(fake_tools):
    fake_tools.register(["ruby", fake_tools.any()], returncode=0)
    fake_tools.register(["ruby", fake_tools.any()], returncode=3)
    assert gem.find("auto")[0] == "ruby"
    assert gem.find("auto") is None


def test_a_bundled_gem_comes_before_an_installed_one(fake_tools, tmp_path):
    (tmp_path / "Gemfile.lock").touch()
    fake_tools.register(["bundle", "info", "mlx", "--path"])
    assert gem.find("auto")[:3] == ("bundle", "exec", "ruby")


def test_a_broken_ruby_is_an_error(fake_tools):
    fake_tools.register(["ruby", fake_tools.any()], returncode=1, stderr="no such version")
    with pytest.raises(HarnessError, match="no such version"):
        gem.find("auto")


def test_a_folder_without_the_gem_is_an_error_unless_it_is_not_needed(monkeypatch, tmp_path):
    monkeypatch.setenv("MLX_RUBY_LIB", str(tmp_path))
    with pytest.raises(HarnessError, match=r"holds no mlx\.rb"):
        gem.find("auto")
    assert gem.find("recorded") is None


@pytest.mark.skipif(not shutil.which("ruby") or bool(gem._too_old()), reason="it needs Ruby 3.1")
@pytest.mark.parametrize("variable", ["MLX_RUBY_LIB", "RUBYLIB"])
def test_a_gem_that_does_not_load_is_an_error(harness, copied, monkeypatch, tmp_path, variable):
    (tmp_path / "mlx.rb").write_text("raise LoadError, 'damaged on purpose'")
    monkeypatch.delenv("RUBYOPT", raising=False)
    monkeypatch.setenv(variable, str(tmp_path))
    run = harness(copied)
    assert (run.returncode, run.stdout) == (2, "")
    assert "cannot run the gem" in run.stderr
    assert "damaged on purpose" in run.stderr
