"""Finding Open MPI, in folders laid out as Homebrew does it. Nothing in them is run."""

import pytest

from ruby_parity.running import backends


@pytest.fixture
def keg(tmp_path, monkeypatch):
    keg = tmp_path.resolve() / "Cellar" / "open-mpi" / "5.0.8"
    for name in ("bin/mpirun", "bin/ompi_info", "lib/libmpi.dylib"):
        (keg / name).parent.mkdir(parents=True, exist_ok=True)
        (keg / name).touch(0o755)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "mpirun").symlink_to(keg / "bin" / "mpirun")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("MLX_MPI_LIBNAME", raising=False)
    monkeypatch.setattr(backends, "find_library", lambda name: None)
    backends.mpi_library.cache_clear()
    yield keg
    backends.mpi_library.cache_clear()


def test_the_ranks_get_the_whole_path_of_the_library_beside_mpirun(keg, tmp_path):
    ((_, environment),) = backends.launches("mpi", [["runner"]] * 2, tmp_path)
    assert environment["MLX_MPI_LIBNAME"] == str(keg / "lib" / "libmpi.dylib")


@pytest.mark.usefixtures("keg")
def test_the_users_choice_comes_first(monkeypatch):
    monkeypatch.setenv("MLX_MPI_LIBNAME", "libmine.dylib")
    assert backends.mpi_library() == "libmine.dylib"


@pytest.mark.parametrize("missing", ["bin/mpirun", "bin/ompi_info", "lib/libmpi.dylib"])
def test_another_mpi_or_half_of_one_is_not_used(keg, missing):
    (keg / missing).unlink()
    assert backends.mpi_library() is None
