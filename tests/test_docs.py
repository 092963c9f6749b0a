"""The manual's code runs, its commands parse, its links work, and its reference is current."""

import argparse
import re
import runpy
import shlex
import shutil

import mlx.core as mx
import numpy as np
import pytest
from scripts import ROOT, SMOL_LM, run

import mlx_nn_utils
from mlx_nn_utils.commands import cli

FILES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = {path.relative_to(ROOT).as_posix().removeprefix("docs/"): path for path in FILES}
TINY = "models/my-model"
"""Where each test has a tiny model in float32, which stands for those that the pages name."""

LANGUAGE_MODELS, RECIPES = "guides/language-models.md", "guides/recipes.md"
DEVICES = "concepts/devices.md"
WITH_THEIR_OWN_TEST = ("README.md", LANGUAGE_MODELS, RECIPES, DEVICES)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.M | re.S)


def code_of(page):
    return "\n".join(blocks(page, "python")).replace(SMOL_LM, TINY)


def commands_of(page):
    """Give what follows the program's name in each of a page's commands, also under a launcher."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", "")
    found = re.findall(r"(?:^mlx-nn-utils|-m mlx_nn_utils) (.*)", lines, re.M)
    return [shlex.split(line, comments=True) for line in found]


def need_the_lora_extra():
    pytest.importorskip("mlx_nn_utils.finetune")


def execute(code):
    """Run a page's code in this process, and give its variables."""
    if "finetune" in code:
        need_the_lora_extra()
    elif "mlx_lm" in code:
        pytest.importorskip("mlx_lm")
    variables = {"__name__": "page", "TINY": TINY}
    exec(compile(code, "page.py", "exec"), variables)
    return variables


@pytest.fixture(autouse=True)
def _beside_a_tiny_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stored = ROOT / "tests/stored/tiny-model"
    shutil.copytree(stored, TINY)
    weights = mx.load(str(stored / "model.safetensors"))
    wide = {name: weight.astype(mx.float32) for name, weight in weights.items()}
    mx.save_safetensors(f"{TINY}/model.safetensors", wide, {"format": "mlx"})


@pytest.mark.parametrize("page", [p for p in PAGES if code_of(p) and p not in WITH_THEIR_OWN_TEST])
def test_code_runs(page):
    execute(code_of(page))


@pytest.mark.slow
@pytest.mark.parametrize(("page", "ranks"), [(DEVICES, 1), ("guides/several-macs.md", 2)])
def test_code_runs_in_processes_of_its_own(page, ranks, tmp_path):
    """One page changes the limits of its process, and the other is for several."""
    (tmp_path / "page.py").write_text(f"{code_of(page)}\nprint('The end.')")
    assert run("page.py", cwd=tmp_path, ranks=ranks).count("The end.") == ranks


@pytest.mark.slow
def test_ten_lines_train_evaluate_and_generate(capsys):
    code = code_of("README.md")
    assert len(list(filter(None, code.splitlines()))) <= 10
    trained = execute(code)["run"]
    first, *_, last = (line["val_loss"] for line in trained.metrics if "val_loss" in line)
    assert last < first
    scores, answer = capsys.readouterr().out.split("\n", 1)
    assert float(re.search(r"'loss': ([\d.]+)", scores)[1]) == pytest.approx(last, rel=1e-4)
    assert answer != "\n"


@pytest.mark.slow
def test_mlx_lms_trainer_ends_on_the_adapters_of_plain_mlx_lm(monkeypatch):
    block = pytest.importorskip("mlx_lm.models.llama").TransformerBlock
    monkeypatch.setattr(block, "__call__", block.__call__)  # grad_checkpoint patches the class.
    recipe = code_of(LANGUAGE_MODELS).partition("lm.stream_inplace(model)")[0]
    plain = recipe.replace("checkpoint_inplace(block)", "pass").replace(", loss=loss)", ")")
    stock = plain.replace("iters=3", "iters=3, grad_checkpoint=True")
    assert "checkpoint_inplace(" not in plain
    assert "loss=" not in plain

    def adapters(code):
        mx.random.seed(0)
        execute(code)
        weights = mx.load("adapters.safetensors")
        return np.concatenate([weights[k] for k in sorted(weights) if "lora_b" in k], axis=None)

    truth = adapters(plain)
    ours, theirs = (np.linalg.norm(adapters(code) - truth) for code in (recipe, stock))
    assert ours < 1e-3 * np.linalg.norm(truth) < theirs


PLAIN_FORMS = """
from mlx_nn_utils.commands.measuring import relative_error

def plain_distill(model, tokens):
    ours, theirs = nn.log_softmax(model(tokens)), nn.log_softmax(reference(tokens))
    return (mx.exp(theirs) * (theirs - ours)).sum(-1).mean()

model.eval()
reference.model.norm.weight *= 0.9
tokens = mx.random.randint(0, 99, (4, 20))
results = [nn.value_and_grad(model, fn)(model, tokens) for fn in (distill, plain_distill)]
assert relative_error(*results) < 1e-3
"""


@pytest.mark.slow
def test_distillation_equals_its_plain_form():
    execute(code_of(LANGUAGE_MODELS) + PLAIN_FORMS)


PLAIN_RECIPES = """
from mlx.optimizers import SGD
from mlx.utils import tree_map
from mlx_nn_utils.commands.measuring import measure, relative_error

reference = load(TINY)[0]

def plain_dpo(model, prompts, answers, _):
    rows = mx.concatenate([mx.repeat(prompts, 2, 0), answers.flatten(0, 1)], 1)
    ours, theirs = (
        -nn.losses.cross_entropy(m(rows[:, :-1])[:, -5:], rows[:, -5:]).sum(-1)
        for m in (model, reference)
    )
    return mx.log1p(mx.exp(-(ours - theirs).reshape(-1, 2) @ mx.array([0.1, -0.1]))).mean()

def plain_contrastive(towers, queries, documents):
    a, b = towers.query(queries), towers.document(documents)
    cosines = a @ b.T * mx.rsqrt((a * a).sum(-1)[:, None] * (b * b).sum(-1))
    return -mx.diag(nn.log_softmax(20 * cosines)).mean()

def plain_captioning(vlm, patches, captions):
    inputs = mx.concatenate([vlm.projector(patches), model.model.embed_tokens(captions)], 1)
    logits = model(None, input_embeddings=inputs)[:, -7:-1]
    return nn.losses.cross_entropy(logits, captions).mean()

peaks = [
    measure(lambda: nn.value_and_grad(towers, fn)(towers, *texts)).memory
    for fn in (contrastive, plain_contrastive)
]
assert peaks[0] < peaks[1] / 3, peaks
for owner, recipe, plain, batch, parts in (
    (model, dpo, plain_dpo, pairs, 2),
    (towers, contrastive, plain_contrastive, texts, 1),
    (vlm, captioning, plain_captioning, images, 1),
):
    before, truth = owner.trainable_parameters(), nn.value_and_grad(owner, plain)(owner, *batch)
    mx.eval(truth)
    loss = make_train_step(owner, recipe, SGD(1.0), micro_batches=parts)(*batch).loss
    gradients = tree_map(mx.subtract, before, owner.trainable_parameters())
    assert relative_error((loss, gradients), truth) < 1e-3, recipe
    owner.update(before)
"""


@pytest.mark.slow
def test_the_recipes_equal_their_plain_forms():
    execute(code_of(RECIPES) + PLAIN_RECIPES)


def test_an_ema_is_the_running_average_also_across_a_resumed_run():
    first, *_, last = blocks(RECIPES, "python")
    recipe = execute(first.partition("model, tokenizer")[0] + last)
    build, train_once = recipe["build"], recipe["train_once"]
    both, step = build()
    average = np.array(both.net.weight)
    for number in range(6):
        if number == 3:
            step.save("halfway")
            both, step = build()
            step.load("halfway")
        train_once(both, step, mx.random.normal((8, 4)))
        average = 0.99 * average + 0.01 * np.array(both.net.weight)
    np.testing.assert_allclose(both.ema.weight, average, atol=1e-6)
    assert not np.allclose(both.net.weight, average, atol=1e-2)


class Parsed(Exception):
    """Ends a command before it does any work."""


@pytest.mark.parametrize(
    "words", [words for page in PAGES for words in commands_of(page)], ids=" ".join
)
def test_a_command_parses(words, monkeypatch):
    need_the_lora_extra()
    from mlx_nn_utils.commands.lora import VERBS
    from mlx_nn_utils.finetune import Config

    def parse(parser, arguments):
        parser.allow_abbrev = False
        raise Parsed(vars(real(parser, arguments)))

    real = argparse.ArgumentParser.parse_args
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse)
    with pytest.raises(Parsed) as parsed:
        cli.main(words)
    if words[0] == "lora":
        (flags,) = parsed.value.args
        Config(**{key: x for key, x in flags.items() if key not in (*VERBS, "config")})


@pytest.mark.parametrize("page", [page for page in PAGES if commands_of(page)])
def test_a_page_says_how_to_run_its_commands_twice(page):
    writes = any("--train" in words or words[0] == "export" for words in commands_of(page))
    assert "--overwrite" in PAGES[page].read_text() or not writes


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "yaml")])
def test_yaml_holds_only_valid_options(page, tmp_path):
    need_the_lora_extra()
    from mlx_nn_utils.commands.options import with_file
    from mlx_nn_utils.finetune import Config, events
    from mlx_nn_utils.finetune.optimizers import make_optimizer

    for text in blocks(page, "yaml"):
        (tmp_path / "options.yaml").write_text(text)
        with events.listening([lambda event: pytest.fail(event.text)]):
            make_optimizer(Config(**with_file({}, "options.yaml", ())))


def links_of(page):
    """Give the file and the anchor of each link that stays in the repository."""
    path = PAGES[page]
    found = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text())
    return [((path.parent / to).resolve() if to else path, anchor) for to, anchor in found]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in links_of(page):
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_links_to_every_page():
    assert {path.resolve() for path in FILES[1:]} <= {path for path, _ in links_of("README.md")}


def test_the_code_names_only_pages_that_exist():
    files = [*ROOT.glob("mlx_nn_utils/**/*.py"), *ROOT.glob("ruby_parity/**/*.py")]
    named = re.findall(r"docs/([\w/-]+\.md)", "".join(file.read_text() for file in files))
    assert set() < set(named) <= set(PAGES)


@pytest.mark.parametrize(
    ("page", "script", "function"),
    [
        ("api", "make_api.py", "api_page"),
        ("finetune", "make_api.py", "finetune_page"),
        ("options", "make_options.py", "page"),
    ],
)
def test_the_reference_is_current(page, script, function):
    if page != "api":
        need_the_lora_extra()
    current = runpy.run_path(str(ROOT / "docs" / script))[function]()
    assert PAGES[f"reference/{page}.md"].read_text() == current, f"Run docs/{script}"


def test_the_reference_has_every_export():
    headings = re.findall(r"^### (\w+)", PAGES["reference/api.md"].read_text(), re.M)
    assert set(mlx_nn_utils.__all__) <= set(headings)
