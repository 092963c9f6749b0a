"""Every name that a case may use without defining it. A case can call nothing else."""

from ruby_parity.reading.arrays import DTYPES

# A runner finds the first five kinds by name in its own MLX, and implements each helper.
_WORDS_BY_KIND = {
    "dtype": " ".join(DTYPES),
    "core": """
        add subtract multiply divide matmul square tanh sin exp sum mean reshape transpose
        take_along_axis logsumexp concatenate stop_gradient ones_like grad jvp vjp vmap
    """,
    "layer": """
        Linear Embedding LayerNorm RMSNorm BatchNorm Conv1d Conv2d Dropout ReLU Tanh Sequential
        MultiHeadAttention TransformerEncoderLayer
    """,
    "optimizer": "SGD Adam AdamW RMSprop Adagrad Lion",
    "method": "parameters trainable_parameters freeze unfreeze eval update astype",
    "helper": """
        value_and_grad checkpoint checkpoint_block average_gradients nn_average_gradients
        contains_array_leaf Module list get do repeat evaluate object raise uniform cross_entropy
        causal_mask world subgroup group_of_size stream
    """,
}

WORDS = {word: kind for kind, words in _WORDS_BY_KIND.items() for word in words.split()}
