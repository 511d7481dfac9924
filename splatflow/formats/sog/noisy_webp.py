"""Write lossless WebP (RFC 9649) for images that are mostly noise.

Only the pixel to its left tells anything of a splat's. So this leaves out the searches on which
libwebp spends its time: it takes the best of six filters, and gives each channel a Huffman code.
Where filtered pixels take few values, the format's colour cache codes each as one symbol. The files
are as small, in a tenth of the time.
"""

import itertools
import struct
from typing import Any

import numpy as np

from splatflow.core.intrinsics import store_word
from splatflow.core.jit import inline, kernel
from splatflow.core.sizes import ceil_div
from splatflow.formats.huffman import LENGTH_BITS, LENGTH_MASK
from splatflow.formats.sog.prefix_codes import (
    Field,
    described,
    field_of,
    fit_code,
    joined,
    only_symbol,
)
from splatflow.formats.splat_values import Array

BAND_ROWS = 4
"""The fewest rows that can have codes of their own."""

_CACHE_BITS, _LONGEST_COPY = 10, 4096
# One table holds the symbols of all channels. Green's go on with copies and the cache's slots.
_RED, _BLUE, _ALPHA, _GREEN = range(0, 1024, 256)
_COPIES = _GREEN + 256
_SLOTS = _COPIES + 24
_SYMBOLS = _SLOTS + (1 << _CACHE_BITS)
_CHANNELS = slice(_GREEN, None), *(slice(at, at + 256) for at in (_RED, _BLUE, _ALPHA))
_SAMPLE_PIXELS, _BITS_TO_DESCRIBE = 1 << 13, 6

Encoded = bytes | memoryview
"""An image is not copied out of the array that it was packed in."""
Shares = tuple[int, int, int]
"""In 32nds: what is taken of green from red, of green from blue, and of red from blue."""
Way = tuple[Shares, bool]
"""And whether to subtract the pixel to the left."""
_NO_SHARES, _ALL_GREEN = (0, 0, 0), (32, 32, 0)


def encode_noisy_webp(pixels: Array, kinds: Array | None = None) -> memoryview:
    """Encode (height, width) RGBA words. Bands of one of up to 256 `kinds` share their codes."""
    height, width = pixels.shape
    bands = np.zeros(ceil_div(height, BAND_ROWS), int) if kinds is None else kinds
    bands = np.unique(bands, return_inverse=True)[1]
    groups = np.repeat(bands, BAND_ROWS)[:height]
    (shares, less_left), is_cached = _best_way(pixels, groups)
    counts, _ = _counted(pixels, (shares, less_left), groups, is_cached)
    fields = [(0x2F, 8), (width - 1, 14), (height - 1, 14), (1, 1), (0, 3)]
    if less_left:  # An image of predictors, in which every one is number 1.
        fields += [(1, 1), (0, 2), (7, 3), (0, 1), *map(only_symbol, (1, 0, 0, 0, 0))]
    if any(shares):  # An image of colour transforms, which are all the same too.
        green_in_red, green_in_blue, red_in_blue = (share & 0xFF for share in shares)
        symbols = green_in_blue, red_in_blue, green_in_red, 0, 0
        fields += [(1, 1), (1, 2), (7, 3), (0, 1), *map(only_symbol, symbols)]
    fields += [(0, 1), (1 | _CACHE_BITS << 1, 5) if is_cached.any() else (0, 1)]
    fields += [(1, 4), *_map_of(bands, ceil_div(width, BAND_ROWS))] if bands.any() else [(0, 1)]
    codes, used = np.zeros(counts.shape, np.uint32), _SYMBOLS if is_cached.any() else _SLOTS
    for code, own in zip(codes[:, :used], counts[:, :used], strict=True):
        for channel in _CHANNELS:
            code[channel] = fit_code(own[channel])
            fields += described(code[channel], own[channel])
        fields.append(only_symbol(0))  # The code of distances, which no pixel uses.
    head, head_bits = joined(fields)
    size = (head_bits + int((counts * (codes & LENGTH_MASK)).sum()) + 7) // 8
    padded = size + size % 2
    start = struct.pack("<4sI8sI", b"RIFF", 12 + padded, b"WEBPVP8L", size)
    first_bit, out = 8 * len(start) + head_bits, np.empty(len(start) + size + 8, np.uint8)
    given = start + head.to_bytes(head_bits // 8 + 1, "little")
    out[: len(given)] = np.frombuffer(given, np.uint8)
    tables = (codes >> LENGTH_BITS).astype(np.uint64), codes.astype(np.uint8)
    cache = is_cached, bool(is_cached.any())
    _pack(pixels, shares, less_left, groups, *cache, *tables, first_bit, out)
    out[len(start) + size] = 0
    return out[: len(start) + padded].data


def _best_way(pixels: Array, groups: Array) -> tuple[Way, Array]:
    """Return the best filter, and which groups use the cache."""
    sizes = np.bincount(groups)
    wanted = max(_SAMPLE_PIXELS, pixels.size // 64)
    steps = np.maximum(1, sizes * pixels.shape[1] // wanted)
    rows = np.concatenate([np.flatnonzero(groups == at)[::step] for at, step in enumerate(steps)])
    sample, groups, ways, costs = pixels[rows], groups[rows], [], []
    always, never = np.ones(len(sizes), bool), np.zeros(len(sizes), bool)

    def cost(way: Way, is_cached: Array) -> Array:
        bits, symbols = _counted(sample, way, groups, is_cached)[1]
        return np.asarray(bits * steps + _BITS_TO_DESCRIBE * symbols)

    for less_left in (False, True):
        choices = [*dict.fromkeys([_NO_SHARES, _ALL_GREEN, _fitted_shares(sample, less_left)])]
        bits = np.array([cost((shares, less_left), never) for shares in choices])
        # Shares change little of what the cache finds.
        ways.append((choices[best := bits.sum(axis=1).argmin()], less_left))
        costs.append([bits[best], cost(ways[-1], always)])
    best = np.min(costs, axis=1).sum(axis=1).argmin()
    # The cache takes time, so it must save something.
    return ways[best], costs[best][1] < 0.99 * costs[best][0]


def _fitted_shares(pixels: Array, less_left: bool) -> Shares:
    """By least squares, from sums of whole numbers."""
    own, left = (np.ravel(at[:, ::4]).view(np.int8) for at in (pixels[:, 1:], pixels[:, :-1]))
    values = (own - left if less_left else own).reshape(-1, 4).astype(np.int64)
    (rr, rg, rb, _), (_, gg, gb, _), *_ = (values.T @ values + np.eye(4, dtype=int)).tolist()
    both = rr * gg - rg * rg
    shares = rg / gg, (gb * rr - rb * rg) / both, (rb * gg - gb * rg) / both
    first, second, third = (min(max(round(32 * share), -128), 127) for share in shares)
    return first, second, third


def _map_of(bands: Array, across: int) -> list[Field]:
    """Return the image of each tile's group: for a run of bands, one tile and copies of it."""
    symbols: list[tuple[int, Field]] = []
    for group, run in itertools.groupby(bands.tolist()):
        symbols.append((group, (0, 0)))
        for left in range(across * len([*run]) - 1, 0, -_LONGEST_COPY):
            more = min(left, _LONGEST_COPY) - 1
            bits = max(0, more.bit_length() - 2)
            symbols.append((256 + 2 * bits + (more >> bits), (more & (1 << bits) - 1, bits)))
    counts = np.bincount([symbol for symbol, _ in symbols], minlength=_SLOTS - _GREEN)
    code = fit_code(counts)
    # No cache. Red, blue and alpha are 0, and the only distance is that of the tile to the left.
    head = [(0, 1), *described(code, counts), *map(only_symbol, (0, 0, 0, 1))]
    return [*head, *(at for symbol, more in symbols for at in (field_of(code, symbol), more))]


def _counted(pixels: Array, way: Way, groups: Array, is_cached: Array) -> tuple[Array, Array]:
    """Also return, for each group, about the bits of its pixels, and how many symbols it uses."""
    counts = np.zeros((len(is_cached), _SYMBOLS), np.int64)
    sizes = np.zeros((2, len(is_cached)), np.int64)
    _count(pixels, *way, groups, is_cached, bool(is_cached.any()), counts, sizes)
    return counts, sizes


@inline
def _minus(a: Any, b: Any) -> Any:
    """Each byte wraps by itself."""
    tops = np.uint32(0x80808080)
    return np.uint32(((a | tops) - (b & ~tops)) ^ ((a ^ ~b) & tops))


@inline
def _share_of(share: Any, byte: Any) -> Any:
    return np.int32(np.int32(np.int8(share) * np.int8(byte)) >> 5)


@inline
def _filter(pixels: Array, row: int, shares: Shares, less_left: bool, out: Array) -> None:
    u, (green_in_red, green_in_blue, red_in_blue) = np.uint32, shares
    line, left_mask = pixels[row], u(0xFFFFFFFF * less_left)
    # A row's first pixel follows the one above it, and the image's an opaque black.
    out[0] = _minus(line[0], u((pixels[row - 1, 0] if row else 0xFF000000) & left_mask))
    later, outs = line[1:], out[1:]
    for at in range(len(later)):
        outs[at] = _minus(later[at], u(line[at] & left_mask))
    for at in range(len(out) if green_in_red | green_in_blue | red_in_blue else 0):
        red, green = out[at], out[at] >> 8
        from_blue = _share_of(green_in_blue, green) + _share_of(red_in_blue, red)
        out[at] = _minus(
            out[at], u(_share_of(green_in_red, green) & 0xFF | (from_blue & 0xFF) << 16)
        )


@inline
def _slot(pixel: int) -> np.uint64:
    argb = pixel & 0xFF00FF00 | (pixel & 0xFF) << 16 | pixel >> 16 & 0xFF
    return np.uint64(np.uint32(argb * 0x1E35A7BD) >> 32 - _CACHE_BITS)


@inline
def _log2(count: Any) -> Any:
    """In 4096ths, plus a constant. By whole numbers, which every processor rounds alike."""
    bits = np.int64(np.float32(count).view(np.int32) >> 11)
    return bits + ((bits & 4095) * (4096 - (bits & 4095)) * 11 >> 17)


@kernel
def _count(
    pixels: Array,
    shares: Shares,
    less_left: bool,
    groups: Array,
    is_cached: Array,
    has_cache: bool,
    counts: Array,
    sizes: Array,
) -> None:
    u, cache = np.uint64, np.zeros(1 << _CACHE_BITS, np.uint32)
    line = np.empty(pixels.shape[1], np.uint32)
    for row in range(len(pixels)):
        _filter(pixels, row, shares, less_left, line)
        own, looks = counts[groups[row]], is_cached[groups[row]]
        unlike, parts = np.uint32(0), line.view(np.uint8)
        for at in range(len(line)):
            unlike = np.uint32(unlike | line[at] ^ line[0])
        # Adding to one count for every pixel would take longer than all the rest.
        has_alpha, new = unlike >> 24 != 0, len(line)
        for at in range(len(line)):
            if has_cache:
                pixel, slot = line[at], _slot(line[at])
                is_known, cache[slot] = looks & (cache[slot] == pixel), pixel
                if is_known:
                    own[u(_SLOTS) + slot] += 1
                    new -= 1
                    continue
            own[u(_RED + parts[u(4 * at)])] += 1
            own[u(_GREEN + parts[u(4 * at + 1)])] += 1
            own[u(_BLUE + parts[u(4 * at + 2)])] += 1
            if has_alpha:
                own[u(_ALPHA + parts[u(4 * at + 3)])] += 1
        own[u(_ALPHA + parts[3])] += 0 if has_alpha else new
    for group in range(len(counts)):
        for first in range(0, _COPIES, 256):
            own = counts[group, first : _SYMBOLS if first == _GREEN else first + 256]
            total = bits = used = 0
            for at in range(len(own)):
                total, used = total + own[at], used + (own[at] > 0)
            # No symbol takes less than a bit, unless it is the only one.
            for at in range(len(own) if used > 1 else 0):
                bits += own[at] * max(_log2(total) - _log2(own[at]), 4096)
            sizes[0, group] += bits // 4096
            sizes[1, group] += used


@kernel
def _pack(
    pixels: Array,
    shares: Shares,
    less_left: bool,
    groups: Array,
    is_cached: Array,
    has_cache: bool,
    all_codes: Array,
    all_lengths: Array,
    start: int,
    out: Array,
) -> None:
    u, cache = np.uint64, np.zeros(1 << _CACHE_BITS, np.uint32)
    line = np.empty(pixels.shape[1], np.uint32)
    place, filled = u(start >> 3), u(start & 7)
    held = u(out[place])
    for row in range(len(pixels)):
        _filter(pixels, row, shares, less_left, line)
        group = groups[row]
        parts, codes, lengths = line.view(np.uint8), all_codes[group], all_lengths[group]
        looks = is_cached[group]
        for at in range(len(line)):
            symbol = u(_ALPHA + parts[u(4 * at + 3)])
            value, bits = codes[symbol], u(lengths[symbol])
            for first, channel in ((_BLUE, 2), (_RED, 0), (_GREEN, 1)):
                symbol = u(first + parts[u(4 * at + channel)])
                length = u(lengths[symbol])
                value, bits = value << length | codes[symbol], bits + length
            if has_cache:
                pixel, slot = line[at], _slot(line[at])
                is_known, cache[slot] = looks & (cache[slot] == pixel), pixel
                code, length = codes[u(_SLOTS) + slot], u(lengths[u(_SLOTS) + slot])
                value, bits = code if is_known else value, length if is_known else bits
            held, filled = held | value << filled, filled + bits
            store_word(out, place, held)
            place, held, filled = place + (filled >> u(3)), held >> (filled & u(56)), filled & u(7)
