"""An export loses nothing, and leaves nothing half done."""

import shutil
import signal
from pathlib import Path

import pytest
from exporting import export, files_in, finetune, kept_by, loaded, save_base, save_run
from scripts import run

from mlx_nn_utils.commands.cli import main


@pytest.fixture(autouse=True)
def _a_run(_in_a_new_folder):
    save_base()
    save_run(0.1)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--to base --overwrite", "base model's folder"),
        ("--to base/new", "base model's folder"),
        ("--to link/new.gguf --format gguf", "base model's folder"),
        ("--to adapters --overwrite --format peft", "belongs to the run"),
        ("--to adapters/best", "belongs to the run"),
        ("--to adapters/metrics.jsonl", "belongs to the run"),
        ("--to adapters --adapter-path adapters/best --overwrite", "belongs to the run"),
        ("--to other --overwrite", "belongs to the run"),
        ("--to data", "pass --overwrite"),
        ("--to data/train.jsonl --overwrite", "is a file"),
        ("--to data/train.jsonl --overwrite --format gguf", "ends in .gguf"),
        ("--to data/train.jsonl/out", "Cannot write --to"),
        ("--to out.gguf", "Add --format gguf"),
        ("--to out --bits 7", "--bits must be one of 2, 3"),
        ("--to out.gguf --format gguf --bits 6", "--bits must be one of 4, 5"),
        ("--to out --format peft --bits 4", "Leave out --bits"),
        ("--to out --data missing", "missing"),
    ],
)
def test_a_refusal_changes_nothing(capsys, flags, words):
    Path("link").symlink_to("base")
    shutil.copytree(shutil.copytree("adapters", "other"), "adapters/best")
    before = files_in()
    assert main(["export", *flags.split()]) == 2
    assert words in capsys.readouterr().err
    assert files_in() == before


def test_a_folder_that_the_base_links_to_is_not_replaced():
    shutil.move("base", "store")
    Path("base").mkdir()
    for file in Path("store").iterdir():
        Path("base", file.name).symlink_to(file.resolve())
    with pytest.raises(finetune.Error, match="base model's folder"):
        export("store", overwrite=True)


def test_overwriting_replaces_the_model_and_spares_other_files():
    export("adapters/out", "peft")
    Path("adapters/out/notes.txt").write_text("mine")
    Path("adapters/out/model-00002-of-00002.safetensors").write_text("of an older model")
    export("adapters/out", overwrite=True)
    export("fresh")
    new, fresh = ({p.name: x for p, x in files_in(f).items()} for f in ("adapters/out", "fresh"))
    assert new == fresh | {"notes.txt": b"mine"}


def test_two_exports_to_one_place_do_not_mix():
    def again(event):
        if getattr(event, "task", "") == "Merging" and event.done == 1:
            with pytest.raises(finetune.Error, match="Another export"):
                export()
            tried.append(event)

    tried = []
    finetune.Run.open("adapters").export("out", callbacks=[again])
    assert tried
    assert kept_by(loaded("out")) > 0.95


def test_another_base_is_refused_unless_it_is_named_and_the_training_holds():
    shutil.rmtree("adapters")
    config = finetune.Config(model="base", data="data", num_layers=1, iters=6, learning_rate=3e-3)
    rows = [{"text": "free of charge, to any person"}] * 4
    finetune.train(config, rows)
    pytest.importorskip("mlx_lm").convert("base", "wide", dequantize=True)
    assert finetune.Run.open("adapters", model="wide").export("out", rows=rows).checked_on
    save_base(bits=8)
    with pytest.raises(finetune.Error, match="now has other weights"):
        export("changed")
    with pytest.raises(finetune.Error, match="do not show that its training holds"):
        finetune.Run.open("adapters", model="base").export("changed")
    assert not Path("changed").exists()


def test_a_budget_that_holds_no_block_is_refused():
    save_base(bits=None, intermediate_size=4096)
    save_run()
    with pytest.raises(finetune.Error, match="Raise --memory-budget"):
        finetune.Run.open("adapters", memory_budget=2**21).export("out")


def test_a_damaged_base_is_named():
    file = Path("base/model.safetensors")
    file.write_bytes(file.read_bytes()[:-2000])
    with pytest.raises(finetune.Error, match="damaged or cut short"):
        export()


FULL_DISK_THEN_KILL = """
import os, resource, signal
from mlx_nn_utils import finetune

run, limits = finetune.Run.open("adapters"), resource.getrlimit(resource.RLIMIT_FSIZE)
for to, format, size in [
    ("old", "mlx", 4000), ("old", "peft", 4000), ("new", "mlx", 40000), ("old.gguf", "gguf", None)
]:
    def fill(event):
        if getattr(event, "task", "") == "Checking the merge":
            resource.setrlimit(resource.RLIMIT_FSIZE, (40000, limits[1]))
    resource.setrlimit(resource.RLIMIT_FSIZE, (size or limits[0], limits[1]))
    try:
        run.export(to, format, overwrite=True, callbacks=[fill])
    except finetune.Error as error:
        print(error, flush=True)
resource.setrlimit(resource.RLIMIT_FSIZE, limits)

def kill(event):
    if getattr(event, "task", "") == "Checking the merge":
        os.kill(os.getpid(), signal.SIGKILL)

run.export("new", callbacks=[kill])
"""


@pytest.mark.slow
def test_a_full_disk_and_a_kill_leave_old_exports_whole_and_no_new_model():
    export("old")
    export("old.gguf", "gguf")
    before = files_in()
    output = run("-c", FULL_DISK_THEN_KILL, cwd=".", status=-signal.SIGKILL)
    assert output.count("Cannot write --to") == 4
    left = {path for path, _ in files_in().items() - before.items()}
    assert before.items() <= files_in().items()
    assert {path.parts[0] for path in left} == {".new.unfinished"}
    assert "config.json" not in {path.name for path in left}
    export("new")
    assert not Path(".new.unfinished").exists()
