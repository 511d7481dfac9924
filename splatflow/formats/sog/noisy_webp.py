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

from splatflow.core.jit import inline, kernel
from splatflow.core.sizes import ceil_div
from splatflow.formats.sog.prefix_codes import (
    LENGTH_BITS,
    LENGTH_MASK,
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

Shares = tuple[int, int, int]
"""In 32nds: what is taken of green from red, of green from blue, and of red from blue."""
Way = tuple[Shares, bool]
"""And whether to subtract the pixel to the left."""
_NO_SHARES, _ALL_GREEN = (0, 0, 0), (32, 32, 0)


def encode_noisy_webp(pixels: Array, kinds: Array | None = None) -> bytes:
    """Encode (height, width) RGBA words. Bands of one of up to 256 `kinds` share their codes."""
    height, width = pixels.shape
    bands = np.zeros(ceil_div(height, BAND_ROWS), int) if kinds is None else kinds
    bands = np.unique(bands, return_inverse=True)[1]
    groups = np.repeat(bands, BAND_ROWS)[:height]
    (shares, less_left), is_cached = _best_way(pixels, groups)
    coded = _filtered(pixels, shares, less_left)
    counts = _counted(coded, groups, is_cached)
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
    words = np.empty(size // 8 + 2, "<u8")
    start = np.frombuffer(head.to_bytes(8 * (head_bits // 64 + 1), "little"), "<u8")
    words[: len(start)] = start
    _pack(coded, groups, is_cached, bool(is_cached.any()), codes, head_bits, words)
    padded = size + size % 2
    riff = struct.pack("<4sI8sI", b"RIFF", 12 + padded, b"WEBPVP8L", size)
    return b"".join([riff, words.view(np.uint8)[:padded].data])


def _best_way(pixels: Array, groups: Array) -> tuple[Way, Array]:
    """Return the best filter, and which groups use the cache."""
    sizes = np.bincount(groups)
    wanted = max(_SAMPLE_PIXELS, pixels.size // 64)
    steps = np.maximum(1, sizes * pixels.shape[1] // wanted)
    rows = np.concatenate([np.flatnonzero(groups == at)[::step] for at, step in enumerate(steps)])
    sample, groups, ways, costs = pixels[rows], groups[rows], [], []
    always, never = np.ones(len(sizes), bool), np.zeros(len(sizes), bool)
    for less_left in (False, True):
        plain = _filtered(sample, _NO_SHARES, less_left)
        others = {
            at: _filtered(sample, at, less_left) for at in (_ALL_GREEN, _fitted_shares(plain))
        }
        coded = {_NO_SHARES: plain} | others
        bits = _bits(np.array([_counted(at, groups, never) for at in coded.values()]), steps)
        # Shares change little of what the cache finds.
        shares = [*coded][best := bits.sum(axis=1).argmin()]
        ways.append((shares, less_left))
        costs.append([bits[best], _bits(_counted(coded[shares], groups, always), steps)])
    best = np.min(costs, axis=1).sum(axis=1).argmin()
    # The cache takes time, so it must save something.
    return ways[best], costs[best][1] < 0.99 * costs[best][0]


def _fitted_shares(coded: Array) -> Shares:
    """By least squares, from sums of whole numbers."""
    # Exact in float64, whatever the order of the sums.
    values = coded.view(np.int8).reshape(-1, 4)[::4].astype(np.float64)
    (rr, rg, rb, _), (_, gg, gb, _), *_ = (values.T @ values + np.eye(4)).tolist()
    both = rr * gg - rg * rg
    shares = rg / gg, (gb * rr - rb * rg) / both, (rb * gg - gb * rg) / both
    first, second, third = (min(max(round(32 * share), -128), 127) for share in shares)
    return first, second, third


def _bits(counts: Array, repeats: Array) -> Array:
    """Return about the bits of each group, if its pixels came so many times."""
    if not counts[..., _COPIES:].any():
        counts = counts[..., :_COPIES]
    starts = np.arange(0, _COPIES, 256)
    totals = np.add.reduceat(counts, starts, axis=-1)
    total = np.repeat(totals, np.diff(starts, append=counts.shape[-1]), axis=-1)
    # No symbol takes less than a bit, unless it is the only one.
    lengths = np.maximum(_log2(total) - _log2(counts), 4096 * (counts < total))
    bits = (counts * lengths).sum(axis=-1) // 4096
    return np.asarray(bits * repeats + _BITS_TO_DESCRIBE * (counts > 0).sum(axis=-1))


def _log2(counts: Array) -> Array:
    """In 4096ths, plus a constant. As whole numbers, which every processor rounds alike."""
    fraction, exponent = np.frexp(counts)
    return np.asarray(4096 * (exponent + (4 - 4 / 3 * fraction) * fraction), np.int64)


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


def _filtered(pixels: Array, shares: Shares, less_left: bool) -> Array:
    if any(shares) or less_left:
        _filter(source := pixels, shares, less_left, pixels := np.empty_like(source))
    return pixels


def _counted(coded: Array, groups: Array, is_cached: Array) -> Array:
    counts = np.zeros((len(is_cached), _SYMBOLS), np.int64)
    _count(coded, groups, is_cached, bool(is_cached.any()), counts)
    return counts


@inline
def _minus(a: Any, b: Any) -> Any:
    """Each byte wraps by itself."""
    tops = np.uint32(0x80808080)
    return np.uint32(((a | tops) - (b & ~tops)) ^ ((a ^ ~b) & tops))


@inline
def _share_of(share: Any, byte: Any) -> Any:
    return np.int32(np.int32(np.int8(share) * np.int8(byte)) >> 5)


@kernel
def _filter(source: Array, shares: Shares, less_left: bool, pixels: Array) -> None:
    u, (green_in_red, green_in_blue, red_in_blue) = np.uint32, shares
    left_mask = u(0xFFFFFFFF * less_left)
    for row in range(len(source)):
        line, out = source[row], pixels[row]
        # A row's first pixel follows the one above it, and the image's an opaque black.
        out[0] = _minus(line[0], u((source[row - 1, 0] if row else 0xFF000000) & left_mask))
        later, outs = line[1:], out[1:]
        for at in range(len(later)):
            outs[at] = _minus(later[at], u(line[at] & left_mask))
        for at in range(len(out) if green_in_red | green_in_blue | red_in_blue else 0):
            red, green = out[at], out[at] >> 8
            from_blue = _share_of(green_in_blue, green) + _share_of(red_in_blue, red)
            taken = u(_share_of(green_in_red, green) & 0xFF | (from_blue & 0xFF) << 16)
            out[at] = _minus(out[at], taken)


@inline
def _slot(pixel: int) -> np.uint64:
    argb = pixel & 0xFF00FF00 | (pixel & 0xFF) << 16 | pixel >> 16 & 0xFF
    return np.uint64(np.uint32(argb * 0x1E35A7BD) >> 32 - _CACHE_BITS)


@kernel
def _count(pixels: Array, groups: Array, is_cached: Array, has_cache: bool, counts: Array) -> None:
    u, cache = np.uint64, np.zeros(1 << _CACHE_BITS, np.uint32)
    for row in range(len(pixels)):
        line, own, looks = pixels[row], counts[groups[row]], is_cached[groups[row]]
        unlike = np.uint32(0)
        for at in range(len(line)):
            unlike = np.uint32(unlike | line[at] ^ line[0])
        # Adding to one count for every pixel would take longer than all the rest.
        has_alpha, new = unlike >> 24 != 0, 0
        for at in range(len(line)):
            pixel = line[at]
            if has_cache:
                slot = _slot(pixel)
                is_known, cache[slot] = looks & (cache[slot] == pixel), pixel
                if is_known:
                    own[u(_SLOTS) + slot] += 1
                    continue
            new += 1
            own[u(_RED + (pixel & 0xFF))] += 1
            own[u(_GREEN + (pixel >> 8 & 0xFF))] += 1
            own[u(_BLUE + (pixel >> 16 & 0xFF))] += 1
            if has_alpha:
                own[u(_ALPHA + (pixel >> 24))] += 1
        own[u(_ALPHA + (line[0] >> 24))] += 0 if has_alpha else new


@inline
def _before(code: Any, value: Any) -> Any:
    """Put a code in front of some bits. A shift heeds only the low six bits of its length."""
    return np.uint64(value << (code & np.uint64(63)) | code >> np.uint64(LENGTH_BITS))


@kernel
def _pack(
    pixels: Array,
    groups: Array,
    is_cached: Array,
    has_cache: bool,
    codes: Array,
    start: int,
    words: Array,
) -> None:
    u, cache = np.uint64, np.zeros(1 << _CACHE_BITS, np.uint32)
    word, filled = u(start >> 6), u(start & 63)
    held = words[word]
    for row in range(len(pixels)):
        line, own, looks = pixels[row], codes[groups[row]], is_cached[groups[row]]
        for at in range(len(line)):
            pixel = line[at]
            red, green = u(own[u(_RED + (pixel & 0xFF))]), u(own[u(_GREEN + (pixel >> 8 & 0xFF))])
            blue = u(own[u(_BLUE + (pixel >> 16 & 0xFF))])
            alpha = u(own[u(_ALPHA + (pixel >> 24))])
            value = _before(green, _before(red, _before(blue, alpha >> u(LENGTH_BITS))))
            bits = green + red + blue + alpha
            if has_cache:
                slot = _slot(pixel)
                code, is_known = u(own[u(_SLOTS) + slot]), looks & (cache[slot] == pixel)
                value = code >> u(LENGTH_BITS) if is_known else value
                bits, cache[slot] = code if is_known else bits, pixel
            held |= value << filled
            words[word] = held
            end = filled + (bits & u(63))
            # If a word fills, then `filled` is above 0, since a pixel has under 64 bits.
            held = value >> (-filled & u(63)) if end > u(63) else held
            word, filled = word + (end >> u(6)), end & u(63)
    words[word], words[word + u(1)] = held, 0
