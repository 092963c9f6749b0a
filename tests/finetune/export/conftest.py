import pytest


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def _any_share(monkeypatch):
    """Let a merge stay in its bits. A random model minds noise far more than a real one."""
    monkeypatch.setattr("mlx_nn_utils.finetune.export.exporting._LEAST_KEPT", 0)
