"""What Metal cannot do, or not bit for bit, told from the words that a case uses."""

from ruby_parity.reading.cases import Case

_LOOKUPS = {"Embedding", "take_along_axis"}
_GRADIENTS = {"value_and_grad", "grad", "vjp"}


def obstacle(case: Case) -> str | None:
    """Says why a case cannot run on Metal, or returns None if it can."""
    if "float64" in case.words:
        return "MLX has no float64 on the GPU"
    if "complex64" in case.words and sums_with_atomics(case):
        return "the gem's MLX cannot take the gradient of a complex64 lookup on the GPU"
    return None


def sums_with_atomics(case: Case) -> bool:
    """Whether the case may take the gradient of a lookup, which Metal adds up in any order."""
    return bool(case.words & _LOOKUPS and case.words & _GRADIENTS)
