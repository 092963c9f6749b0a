import mlx.core as mx
import mlx.nn as nn
import pytest
from language_models import KINDS, VOCABULARY, padded_batch, tiny, with_lora
from mlx.utils import tree_map
from support import Tally, TokenModel, assert_close, frozen_copy

from mlx_nn_utils import checkpoint_inplace, lm
from mlx_nn_utils.commands.measuring import measure


def assert_splits(model, trunk, head, tolerance=1e-5):
    tokens = padded_batch()[0]
    hidden, logits = trunk(tokens), model(tokens)
    assert hidden.shape == (*tokens.shape, 32)
    assert_close(head(hidden), logits, tolerance)
    assert_close(head(hidden[1, ::-3]), logits[1, ::-3], tolerance)


@pytest.mark.parametrize("kind", KINDS)
def test_the_head_of_the_trunk_is_the_model(kind):
    model = tiny(kind)
    assert_splits(model, *lm.split_head(model))


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16])
def test_half_precision(dtype):
    model = tiny("capped")
    model.set_dtype(dtype)
    assert_splits(model, *lm.split_head(model), 2e-2)


@pytest.mark.parametrize(("kind", "key"), [("tied", "model.embed_tokens"), ("untied", "lm_head")])
def test_it_follows_new_weights_quantizing_and_adapters(kind, key):
    model = tiny(kind)
    parts = lm.split_head(model)
    model.update(tree_map(lambda x: 2 * x, model.parameters()))
    assert_splits(model, *parts)
    nn.quantize(model, group_size=32)
    assert_splits(model, *parts)
    with_lora(model, keys=[key])
    assert "lora_a" in dict(model.named_modules())[key]
    assert_splits(model, *parts)
    assert_splits(model, *lm.split_head(model))


def test_a_head_of_zeros_or_as_wide_as_the_trunk():
    model = tiny("untied", vocab_size=32)
    model.lm_head.weight = mx.zeros_like(model.lm_head.weight)
    head = lm.split_head(model)[1]
    assert not model.lm_head.weight.any()
    model.lm_head.weight = mx.ones((32, 32))
    assert head(mx.ones((1, 32))).tolist() == [[32.0] * 32]


def test_the_probe_changes_nothing():
    model = with_lora(tiny(), dropout=0.5)
    model.layers[0].eval()

    def state():
        modes = [(type(m), m.training) for m in model.modules()]
        return frozen_copy(model.parameters(), list(mx.random.state)), modes

    before = state()
    lm.split_head(model)
    assert_close(state()[0], before[0], 0)
    assert state()[1] == before[1]


def test_the_probe_evaluates_no_block():
    model = tiny()
    model.args.intermediate_size = 2**24  # Billions of weights, which MLX makes only on demand.
    model.model.layers = [type(model.layers[0])(model.args) for _ in range(4)]
    assert measure(lambda: lm.split_head(model) and []).memory < 1


def test_the_head_does_not_trace_the_blocks_before_it():
    tally, model = Tally(), tiny("head in the trunk")
    plain = type(model.layers[0])

    class Counted(plain):
        def __call__(self, *args, **kwargs):
            tally.tick()
            return super().__call__(*args, **kwargs)

    for block in model.layers:
        object.__setattr__(block, "__class__", Counted)
    head = lm.split_head(model)[1]
    before = tally.read()
    assert head(mx.ones((5, 32))).shape == (5, VOCABULARY)
    assert tally.read() == before > 0


class Mixing(TokenModel):
    def __call__(self, tokens):
        return super().__call__(tokens).cumsum(1)


class Copying(TokenModel):
    def __call__(self, tokens):
        return super().__call__(tokens) + (tokens[..., None] == mx.arange(11))


class Pooling(TokenModel):
    def __call__(self, tokens):
        return super().__call__(tokens).mean(1)


@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        (Mixing, ValueError, "depend on more than its own row.*chunked_loss"),
        (Copying, ValueError, "depend on more than its own row"),
        (Pooling, ValueError, r"but gave \(2, 11\)"),
        (lambda: nn.Linear(5, 5), ValueError, "must give logits, but raised"),
        (lambda: nn.Embedding(9, 9), ValueError, "no submodule is called once"),
        (lambda: (TokenModel(), "tokenizer"), TypeError, "gives the model first"),
    ],
)
def test_where_no_cut_holds_it_says_why(model, error, message):
    with pytest.raises(error, match=message):
        lm.split_head(model())


def test_a_checkpoint_around_trunk_and_head_is_refused():
    model = TokenModel()
    trunk = lm.split_head(model)[0]
    checkpoint_inplace(model)
    with pytest.raises(ValueError, match="holds both the trunk and the head"):
        trunk(mx.array([[1, 2]]))
