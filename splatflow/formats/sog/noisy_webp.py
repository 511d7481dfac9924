"""Write lossless WebP (RFC 9649) for images that are mostly noise.

A splat's pixel seldom repeats an earlier one, and only the pixel to its left tells anything of it.
So this leaves out the searches on which libwebp spends its time: it takes the best of four
filters, and gives each channel a Huffman code. The files are as small, in a tenth of the time.
"""

import itertools
import struct

import numpy as np

from splatflow.core.jit import kernel
from splatflow.formats.splat_values import Array

_RED, _GREEN, _BLUE, _ALPHA = range(4)
_LONGEST_CODE = 15
_GREEN_SYMBOLS = 280
_SAMPLE_STEP = 16
# In the format's order, the lengths of a code that gives each length from 0 to 15 four bits.
_LENGTH_CODE = [0, 0, 4, 4, 4, 4, 4, 4, 0, *[4] * 10]
_REVERSED_NIBBLES = np.array([int(f"{value:04b}"[::-1], 2) for value in range(16)], np.uint8)

Field = tuple[int, int]
"""A value and its number of bits."""


def encode_noisy_webp(rgba: Array) -> bytes:
    """Encode (height, width, 4) bytes."""
    height, width, _ = rgba.shape
    sample = np.ascontiguousarray(rgba[::_SAMPLE_STEP])
    less_green, less_left = min(
        itertools.product((False, True), repeat=2),
        key=lambda choice: _entropy(_filtered(sample, *choice)[1]),
    )
    pixels, counts = _filtered(rgba, less_green, less_left)
    fields = [(0x2F, 8), (width - 1, 14), (height - 1, 14), (1, 1), (0, 3)]
    if less_green:
        fields += [(1, 1), (2, 2)]
    if less_left:  # An image of predictors, in which every one is number 1.
        fields += [(1, 1), (0, 2), (7, 3), (0, 1), *map(_only_symbol, (1, 0, 0, 0, 0))]
    fields.append((0, 3))  # No other transform, no colour cache, and one group of codes.
    lengths, codes = np.zeros((2, 4, 256), np.uint64)
    for channel in (_GREEN, _RED, _BLUE, _ALPHA):
        if len(used := np.flatnonzero(counts[channel])) == 1:
            fields.append(_only_symbol(int(used[0])))
        else:
            rising = used[np.argsort(counts[channel, used], kind="stable")]
            _huffman(counts[channel], rising, lengths[channel], codes[channel])
            fields += _code_lengths(lengths[channel], _GREEN_SYMBOLS if channel == _GREEN else 256)
    fields.append(_only_symbol(0))  # The code of distances, which no pixel uses.
    head, head_bits = 0, 0
    for value, bits in fields:
        head, head_bits = head | value << head_bits, head_bits + bits
    size = (head_bits + int((counts * lengths.astype(np.int64)).sum()) + 7) // 8
    words = np.empty(size // 8 + 2, "<u8")
    start = np.frombuffer(head.to_bytes(8 * (head_bits // 64 + 1), "little"), "<u8")
    words[: len(start)] = start
    _pack(pixels, lengths, codes, head_bits, words)
    padded = size + size % 2
    riff = struct.pack("<4sI8sI", b"RIFF", 12 + padded, b"WEBPVP8L", size)
    return b"".join([riff, words.view(np.uint8)[:padded].data])


def _filtered(rgba: Array, less_green: bool, less_left: bool) -> tuple[Array, Array]:
    """Return the pixels as they are coded, and how often each channel has each value."""
    source = rgba.view("<u4")[..., 0]
    pixels, counts = np.empty_like(source), np.zeros((4, 256), np.int64)
    _filter(source, less_green, less_left, pixels, counts)
    return pixels.reshape(-1), counts


def _entropy(counts: Array) -> int:
    """Return bits, less a constant. In whole numbers, which every processor rounds alike."""
    fraction, exponent = np.frexp(counts)
    return -int((counts * np.rint(4096 * (exponent + (4 - 4 / 3 * fraction) * fraction))).sum())


def _only_symbol(symbol: int) -> Field:
    return 0b101 | symbol << 3, 11


def _code_lengths(lengths: Array, symbols: int) -> list[Field]:
    nibbles = _REVERSED_NIBBLES[np.pad(lengths, (0, symbols - len(lengths)))]
    listed = int.from_bytes((nibbles[::2] | nibbles[1::2] << 4).tobytes(), "little")
    return [(0, 1), (15, 4), *((bits, 3) for bits in _LENGTH_CODE), (0, 1), (listed, 4 * symbols)]


@kernel
def _filter(source: Array, less_green: bool, less_left: bool, pixels: Array, counts: Array) -> None:
    u = np.uint32
    tops, green_mask = u(0x80808080), u(0xFF * less_green)
    for row in range(len(source)):
        line, out = source[row], pixels[row]
        # A row's first pixel follows the one above it, and the image's an opaque black.
        first = u((source[row - 1, 0] if row else 0xFF000000) * less_left)
        for at in range(len(line)):
            a, b = line[at], u(line[at - 1] * less_left) if at else first
            # Each byte wraps by itself.
            a = u(((a | tops) - (b & ~tops)) ^ ((a ^ ~b) & tops))
            b = u((a >> 8 & green_mask) * 0x10001)
            out[at] = u(((a | tops) - (b & ~tops)) ^ ((a ^ ~b) & tops))
        for at in range(len(out)):
            for channel in range(4):
                counts[channel, out[at] >> 8 * channel & 0xFF] += 1


@kernel
def _huffman(counts: Array, rising: Array, lengths: Array, codes: Array) -> None:
    """Fill in the canonical code of the symbols in `rising`, with its bits in stream order."""
    leaves, least, longest = len(rising), 1, _LONGEST_CODE + 1
    weight, depth = np.empty(2 * leaves - 1, np.int64), np.empty(2 * leaves - 1, np.int64)
    while longest > _LONGEST_CODE:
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
    for leaf in range(leaves):
        lengths[rising[leaf]] = depth[leaf]
    code = 0
    for length in range(1, longest + 1):
        for symbol in range(256):
            if lengths[symbol] == length:
                for bit in range(length):
                    codes[symbol] |= np.uint64((code >> bit & 1) << (length - 1 - bit))
                code += 1
        code *= 2


@kernel
def _pack(pixels: Array, lengths: Array, codes: Array, start: int, words: Array) -> None:
    u = np.uint64
    word, filled = u(start >> 6), u(start & 63)
    held = words[word]
    for pixel in pixels:
        value, bits = u(0), u(0)
        for channel in (_GREEN, _RED, _BLUE, _ALPHA):
            symbol = u(pixel >> 8 * channel & 0xFF)
            value |= codes[channel, symbol] << bits
            bits += lengths[channel, symbol]
        held |= value << filled
        words[word] = held
        is_full = (filled + bits) >> u(6)
        held = (value >> u(1) >> (u(63) - filled)) | (held & (is_full - u(1)))
        word, filled = word + is_full, (filled + bits) & u(63)
    words[word], words[word + u(1)] = held, 0
