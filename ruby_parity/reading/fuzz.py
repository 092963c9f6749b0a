"""Draws random cases that stay clear of the ledger's divergences."""

from pathlib import Path
from random import Random

from ruby_parity.reading import cases, documents
from ruby_parity.reading.cases import Case
from ruby_parity.reading.documents import Json

FAILURES = Path("parity-failures")

_FLOATS = ("float32", "float16", "bfloat16")
_DTYPES = (*_FLOATS, *_FLOATS, "int32", "int64", "uint8", "int16", "bool")
_NOT_ARRAYS: list[Json] = [None, 1, 0.5, "'text'", {}, ["list"], ["Linear", 1, 1], ["object", {}]]
_KEYS = ("weight", "bias", "layers", "head", "w0", "scale", "Z", "two words")


def draw(count: int, seed: int) -> list[Case]:
    """Returns `count` cases. A case depends only on the seed and its own number."""
    drawn = []
    for number in range(count):
        random = Random(f"{seed}/{number}")
        kind = random.choices((_averaging, _gradients, _leaves), weights=(6, 3, 1))[0]
        name = f"fuzz-{kind.__name__[1:]}/{seed}-{number}"
        fields = {"name": name, "seed": random.randrange(2**32), **kind(random)}
        drawn.append(cases.build(fields, FAILURES / f"fuzz-{seed}-{number}.json"))
    return drawn


def save(case: Case) -> None:
    """Writes a drawn case to its own case file."""
    fields = ("name", "seed", "ranks", "exact", "let", "result")
    documents.write(case.file, {"cases": [{key: getattr(case, key) for key in fields}]})


def _averaging(random: Random) -> dict[str, Json]:
    dtypes = random.choices(_DTYPES, k=random.choice((1, 1, 1, 2)))
    leaves = [_array(random, random.choice(dtypes)) for _ in range(random.randint(1, 12))]
    ranks = random.randint(1, 4)
    group = random.choice([None, ["world"], ["group_of_size", random.randint(1, 7)]])
    call = ["average_gradients", _tree(random, leaves), group]
    if random.random() < 0.85:
        near_a_boundary = 4 * random.randint(1, 40) + random.choice((-1, 0, 0, 1))
        call += [":all_reduce_size", random.choices((near_a_boundary, 0, None), (8, 1, 1))[0]]
    if random.random() < 0.4:
        call += [":communication_type", random.choice(_FLOATS)]
    return {"ranks": ranks, "exact": True, "result": call}


def _gradients(random: Random) -> dict[str, Json]:
    widths = [random.randint(3, 8) for _ in range(random.randint(2, 5))]
    let: dict[str, Json] = {"x": f"float32[{random.randint(1, 4)},{widths[0]}]"}
    blocks = []
    output: Json = "x"
    for index in range(len(widths) - 1):
        block = f"block{index}"
        let[block] = _block(random, widths[index], widths[index + 1])
        let[f"call{index}"] = _maybe_checkpointed(random, block)
        blocks.append(block)
        output = [f"call{index}", output]
    let["model"] = ["Module", {"blocks": ["list", *blocks]}]
    loss = ["fn", ["x"], ["mean", ["square", output]]]
    return {"let": let, "result": [["value_and_grad", "model", loss], "x"]}


def _block(random: Random, inputs: int, outputs: int) -> Json:
    norms = random.choice(([], [], [["RMSNorm", inputs]], [["LayerNorm", inputs, ":eps", 0.1]]))
    linear = ["Linear", inputs, outputs, ":bias", random.random() < 0.7]
    block = ["Sequential", *norms, linear, [random.choice(("Tanh", "ReLU"))]]
    frozen = (block, ["freeze", block], ["freeze", block, ":keys", "'bias'"])
    return random.choices(frozen, weights=(4, 1, 1))[0]


def _maybe_checkpointed(random: Random, block: str) -> Json:
    counted = ["fn", ["h"], [block, "h"]]
    return random.choice(
        (
            counted,
            ["checkpoint", block],
            ["checkpoint", block, counted],
            ["checkpoint_block", block, counted],
            ["checkpoint", block, ["checkpoint", block, counted]],
        )
    )


def _leaves(random: Random) -> dict[str, Json]:
    leaves = random.choices(_NOT_ARRAYS, k=random.randint(1, 8))
    if random.random() < 0.5:
        leaves[random.randrange(len(leaves))] = _array(random, random.choice(_DTYPES))
    return {"result": ["contains_array_leaf", _tree(random, leaves)]}


def _array(random: Random, dtype: str) -> str:
    shape = random.choices((0, 1, 2, 3, 5), weights=(1, 6, 8, 8, 4), k=random.randint(0, 3))
    return f"{dtype}[{','.join(map(str, shape))}]"


def _tree(random: Random, leaves: list[Json]) -> Json:
    """Nests the leaves, in order, in lists and dicts that are never empty."""
    if len(leaves) == 1 and random.random() < 0.75:
        return leaves[0]
    count = random.randint(min(2, len(leaves)), min(4, len(leaves)))
    cuts = [0, *sorted(random.sample(range(1, len(leaves)), count - 1)), len(leaves)]
    children = [_tree(random, leaves[cuts[i] : cuts[i + 1]]) for i in range(count)]
    if random.random() < 0.5:
        return ["list", *children]
    return dict(zip(random.sample(_KEYS, count), children, strict=True))
