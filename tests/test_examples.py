import codecs
import re
import runpy
import signal
import subprocess
import sys

import mlx.core as mx
import pytest
from scripts import ROOT, environment, run
from support import assert_close

pytestmark = pytest.mark.slow

EXAMPLES, TEXT = ROOT / "examples", ROOT / "LICENSE"


def losses(output):
    (pair,) = re.findall(r"The loss went from ([\d.]+) to ([\d.]+\d)", output)
    return [float(loss) for loss in pair]


def test_multi_loss(tmp_path):
    first, last = losses(run(EXAMPLES / "multi_loss.py", cwd=tmp_path))
    assert last < first / 20


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_train_lm(ranks, tmp_path):
    output = run(EXAMPLES / "train_lm.py", TEXT, "--steps", 20, cwd=tmp_path, ranks=ranks)
    first, last = losses(output)
    assert last < 0.7 * first
    assert "20/20" in output
    assert "After 20 steps, the validation loss is" in output


def test_train_lm_saves_on_ctrl_c_and_resumes_to_the_same_bits(tmp_path):
    script = [EXAMPLES / "train_lm.py", TEXT, "--steps", 24, "--validate-every", 2]
    run(*script, "--folder", "whole", cwd=tmp_path)
    command = [sys.executable, "-u", *map(str, script)]
    with subprocess.Popen(
        command, cwd=tmp_path, env=environment(), stdout=subprocess.PIPE
    ) as process:
        assert process.stdout.readline().startswith(b"After 2 steps")
        process.send_signal(signal.SIGINT)
        assert b"Go on with --resume." in process.communicate(timeout=120)[0]
    assert "Saved step 24" in run(*script, "--resume", cwd=tmp_path)
    whole, resumed = (next(tmp_path.glob(f"{name}/weights-*")) for name in ("whole", "saved-run"))
    assert_close(mx.load(str(resumed)), mx.load(str(whole)), 0)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_finetune_lora_saves_adapters_that_mlx_lm_generates_from(ranks, two_blocks, tmp_path):
    from mlx_lm import generate, load
    from mlx_lm.tuner.trainer import default_loss

    options = "--model", two_blocks, "--steps", 10, "--length", 64, "--learning-rate", 1e-4
    output = run(EXAMPLES / "finetune_lora.py", TEXT, *options, cwd=tmp_path, ranks=ranks)
    first, last = losses(output)
    assert last < 0.8 * first
    assert re.search(r"\d+ tokens/s, peak \d+ MiB", output)

    base, tokenizer = load(str(two_blocks))
    tuned, _ = load(str(two_blocks), adapter_path=str(tmp_path / "adapters"))
    batch = mx.array([tokenizer.encode(TEXT.read_text())[:65]]), mx.array([[0, 64]])
    assert default_loss(tuned, *batch)[0] < 0.8 * default_loss(base, *batch)[0]
    texts = [generate(model, tokenizer, "Permission is", max_tokens=8) for model in (tuned, base)]
    assert "" != texts[0] != texts[1]


def test_the_grpo_example_rewards_only_the_right_digit():
    reward = runpy.run_path(str(EXAMPLES / "grpo/reward.py"))["right_digit"]
    completions = [[{"role": "assistant", "content": text}] for text in ("8", " 8", "1", "18")]
    assert reward(completions=completions, answer=[8] * 4, prompts=[]) == [1, 1, 0, 0]


@pytest.mark.exhaustive
def test_grpo_makes_smol_lm_more_right_on_held_out_rows(smol_lm, tmp_path):
    flags = "--train --train-mode grpo --max-completion-length 2 --iters 10 --learning-rate 1e-4"
    places = "--model", smol_lm, "--data", EXAMPLES / "grpo", "--val-batches", 0
    places += "--reward-funcs", f"{EXAMPLES}/grpo/reward.py:right_digit"
    run("-m", "mlx_nn_utils", "lora", *flags.split(), *places, cwd=tmp_path)
    output = run("-m", "mlx_nn_utils", "eval", cwd=tmp_path)
    ((base, tuned),) = re.findall(r"^reward +([\d.]+) +([\d.]+)$", output, re.MULTILINE)
    assert float(base) < 0.4 < 0.8 < float(tuned)


@pytest.mark.exhaustive
def test_dpo_on_the_pairs_raises_the_held_out_accuracy(smol_lm, tmp_path):
    from mlx_lm import generate, load

    flags = "--train --train-mode dpo --num-layers 4 --epochs 2 --learning-rate 1e-4"
    places = "--model", smol_lm, "--data", EXAMPLES / "pairs"
    output = run("-m", "mlx_nn_utils", "lora", *flags.split(), *places, cwd=tmp_path)
    assert float(re.findall(r"val loss .* accuracy ([\d.]+)", output)[-1]) > 0.8
    tuned = load(smol_lm, adapter_path=str(tmp_path / "adapters"))
    assert generate(*tuned, "Cows eat", max_tokens=4)


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "Cannot read"), (b"\xe9t\xe9", "as UTF-8"), (b"a\0b", "NUL"), (b"", "a longer text")],
)
def test_a_bad_text_file_is_named(content, message, tmp_path):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    assert message in run(EXAMPLES / "train_lm.py", "text", cwd=tmp_path, status=1)


@pytest.mark.parametrize(
    "content", [codecs.BOM_UTF8 + "été\r\nb".encode(), "été\nb".encode("utf-16")]
)
def test_text_from_windows_reads_the_same(content, tmp_path):
    (tmp_path / "text").write_bytes(content)
    assert runpy.run_path(str(EXAMPLES / "corpus.py"))["read_text"](tmp_path / "text") == "été\nb"
