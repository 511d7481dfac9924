"""Canonical Huffman codes of a limited length, as deflate and lossless WebP have them.

Cached kernels do not notice an edit to this file: delete `__pycache__` after one.
"""

import numpy as np

from splatflow.core.jit import inline
from splatflow.formats.splat_values import Array

LENGTH_BITS, LENGTH_MASK = 8, 0xFF
"""A code holds each symbol's bits in stream order, above a byte with their number."""


@inline
def fill_code(counts: Array, rising: Array, limit: int, code: Array) -> None:
    """Fill in the canonical code of the symbols in `rising`, which starts with the rarest."""
    leaves, least, longest = len(rising), 1, limit + 1
    weight, depth = np.empty(2 * leaves - 1, np.int64), np.empty(2 * leaves - 1, np.int64)
    while longest > limit:
        for leaf in range(leaves):
            weight[leaf] = max(counts[rising[leaf]], least)
        # Leaves and inner nodes both come in rising order. `depth` first holds each one's parent.
        leaf, inner = 0, leaves
        for node in range(leaves, len(weight)):
            weight[node] = 0
            for _ in range(2):
                if leaf < leaves and (inner == node or weight[leaf] <= weight[inner]):
                    child, leaf = leaf, leaf + 1
                else:
                    child, inner = inner, inner + 1
                weight[node] += weight[child]
                depth[child] = node
        depth[-1], longest, least = 0, 0, 2 * least
        for node in range(len(depth) - 2, -1, -1):
            depth[node] = depth[depth[node]] + 1
            longest = max(longest, depth[node])
    firsts, number = np.zeros(limit + 1, np.int64), 0
    for leaf in range(leaves):
        code[rising[leaf]] = depth[leaf]
        firsts[depth[leaf]] += 1
    for length in range(1, longest + 1):
        firsts[length], number = number, 2 * (number + firsts[length])
    for symbol in range(len(code)):
        length, bits = int(np.int64(code[symbol])), 0
        for bit in range(length):
            bits = 2 * bits + (firsts[length] >> bit & 1)
        code[symbol] = bits << LENGTH_BITS | length
        firsts[length] += 1
