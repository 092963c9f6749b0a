"""Writing the file, a tensor at a time."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import mlx.core as mx
import numpy as np

from ..layers import Block, split_into_blocks
from ..storage import Arrays, Matrix, Storage, tiles
from ..walking import walk
from .families import Family, add_settings, family_of, unverified
from .tensors import to_bytes, type_of
from .tokenizer import add_tokenizer


@dataclass(frozen=True)
class Header:
    """All of a file but the model's weights. ``tensors`` are those that its settings add."""

    writer: gguf.GGUFWriter
    family: Family
    args: Any
    names: gguf.TensorNameMap
    tensors: Arrays


def describe(model: Any, tokenizer: Any, name: str) -> Header:
    """Describe a model, or refuse it. Nothing is read or written."""
    family, text_model = family_of(model), _text_model(model)
    writer = gguf.GGUFWriter(None, gguf.MODEL_ARCH_NAMES[family.architecture])
    writer.add_name(name)
    tensors = add_settings(writer, family, text_model)
    add_tokenizer(writer, tokenizer, text_model.args.vocab_size)
    names = gguf.get_tensor_name_map(family.architecture, len(model.layers))
    return Header(writer, family, text_model.args, names, tensors)


def write_file(path: Path, header: Header, model: Any) -> Path:
    """Write a merged model whose weights are not yet read."""
    model, writer, sizes = _text_model(model), header.writer, Counter[str]()
    for name, shape, kind in _listing(model, header):
        shape = gguf.quant_shape_to_byte_shape(shape, kind)
        writer.add_tensor_info(name, shape, np.dtype(np.uint8), int(np.prod(shape)), kind)
        sizes[kind.name] += int(np.prod(shape))
    usual = sizes.most_common(1)[0][0].replace("MXFP4", "MXFP4_MOE")
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if usual == "F32" else f"MOSTLY_{usual}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    with closing(writer):
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for block in walk(model, "Writing the GGUF file", model, ()):
            for _, tensor in _tensors(block, header):
                parts = tiles(*tensor.shape) if len(tensor.shape) == 2 else [slice(None)]
                writer.write_tensor_data(np.concatenate([to_bytes(tensor[x]) for x in parts]))
    return path


def usage(path: Path) -> dict[str, str]:
    """Give the lines that run the file."""
    name = "-".join(re.findall("[a-z0-9]+", path.stem.lower())) or "tuned"
    recipe = shlex.quote(f"{path}.Modelfile")
    create = shlex.join(["echo", f'FROM "{path}"']) + f" > {recipe} && ollama create {name}"
    return {
        "llama.cpp": shlex.join(["llama-cli", "--model", str(path), "--jinja"]),
        "Ollama": f"{create} -f {recipe} && ollama run {name}",
    }


def _text_model(model: Any) -> Any:
    return model.get("language_model", model)


def _listing(model: Any, header: Header) -> list[tuple[str, tuple[int, ...], Any]]:
    tensors = [each for block in split_into_blocks(model) for each in _tensors(block, header)]
    return [(name, tensor.shape, type_of(tensor.storage)) for name, tensor in tensors]


def _tensors(block: Block, header: Header) -> Iterator[tuple[str, Matrix]]:
    """Give a block's tensors as llama.cpp expects them, by their names there."""
    family, args = header.family, header.args
    matrices = {f"{path}.weight": weights.matrix for path, weights in block.layers.items()}
    vectors = block.others | (header.tensors if block.module is None else {})
    for own in (*matrices, *vectors):
        if not (name := header.names.get_name(own, try_suffixes=(".weight", ".bias"))):
            raise unverified(f"the weight {own}")
        if own in matrices:
            tensor = matrices[own]
        else:
            vector = family.vector(name, vectors[own], args)
            tensor = Matrix({"weight": vector}, Storage.dense(mx.float32))
        heads = {"attn_q": args.num_attention_heads, "attn_k": args.num_key_value_heads}
        if family.rotates_neighbors and (count := heads.get(name.split(".")[-2])):
            halves = mx.arange(tensor.shape[0]).reshape(count, 2, -1)
            tensor = tensor[halves.swapaxes(1, 2).flatten()]
        yield name, tensor
