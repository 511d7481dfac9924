"""Read the Huffman-coded images of which a lossless WebP (RFC 9649) is made.

libwebp is tuned for pictures, with long copies and short codes. Nearly every pixel of a SOG is
three or four long codes, which this reads sooner, and without the GIL.

The stream is not trusted. Zeros follow it, more than a loop can read between two tests of its end.
"""

from typing import Any

import numpy as np

from splatflow.core.intrinsics import load_word
from splatflow.core.jit import inline, kernel
from splatflow.formats.sog.prefix_codes import LENGTH_ORDER
from splatflow.formats.splat_values import Array

# A table's entry is a symbol above a byte for its length. For a code that is longer than the root's
# bits it is a link: the place of a small table of the other bits.
_ROOT_BITS, _LONGEST, _LINK = 10, 15, 0x80
_LINKED = 1 << _LONGEST - _ROOT_BITS
_COPIES, _SLOTS, _DISTANCES, _MOST_CACHE_BITS = 256, 280, 40, 11
_MOST_SYMBOLS = _SLOTS + (1 << _MOST_CACHE_BITS)
_MOST_ENTRIES = (1 << _ROOT_BITS) + _LINKED * (_MOST_SYMBOLS // 2)
"""Of one code: each link leads to at least two symbols."""
_CODES = 5
"""In a group: for green with copies and the cache's slots, for red, blue, alpha and distance."""
_PADDING = 64
# The pixels that the shortest distance codes name, as (to the left, up), nearest first.
_NEAR = np.array(
    sorted(
        ((x, y) for y in range(8) for x in range(-7, 9) if y or x > 0),
        key=lambda at: (at[0] ** 2 + at[1] ** 2, abs(at[0]), -at[0]),
    )
)


class UnreadableError(Exception):
    """The stream is damaged, or its codes would take too much memory."""


class Stream:
    def __init__(self, data: memoryview) -> None:
        self._data, self._at, self._end = np.zeros(len(data) + _PADDING, np.uint8), 0, 8 * len(data)
        self._data[: len(data)] = data

    def take(self, bits: int) -> int:
        word = int.from_bytes(self._data[self._at // 8 :][:4].tobytes(), "little") >> self._at % 8
        self._go_to(self._at + bits)
        return word & (1 << bits) - 1

    def tiles(self, width: int, height: int) -> tuple[Array, int]:
        """Read an image with a pixel for each square tile, and the log of a tile's side."""
        bits = self.take(3) + 2
        return self.image(-(-width >> bits), -(-height >> bits)), bits

    def image(self, width: int, height: int, is_main: bool = False) -> Array:
        """Return (height, width) RGBA words."""
        cache_bits = self.take(4) if (has_cache := self.take(1)) else 0
        if has_cache and not 1 <= cache_bits <= _MOST_CACHE_BITS:
            raise UnreadableError
        groups, tile_bits = np.zeros((1, 1), np.uint32), 14
        if is_main and self.take(1):
            tiles, tile_bits = self.tiles(width, height)
            groups = np.asarray((tiles & 0xFF) << 8 | tiles >> 8 & 0xFF, np.uint32)
        codes = np.empty((_CODES * (int(groups.max()) + 1), 2), np.uint32)
        tables = np.empty(min(len(codes) * _MOST_ENTRIES, 2 * width * height + 2**19), np.uint32)
        symbols = _SLOTS + (has_cache << cache_bits)
        self._go_to(_read_codes(self._data, self._at, self._end, symbols, codes, tables))
        pixels = np.empty((height, width), np.uint32)
        given = groups, tile_bits, codes, tables, cache_bits, width, pixels.reshape(-1)
        self._go_to(_read_pixels(self._data, self._at, self._end, *given))
        return pixels

    def _go_to(self, at: int) -> None:
        if not 0 <= at <= self._end:
            raise UnreadableError
        self._at = at


@inline
def _peek(data: Array, at: int) -> Any:
    """The next 56 bits."""
    return np.int64(load_word(data, at >> 3) >> (at & 7)) & (1 << 56) - 1


@inline
def _fill_table(lengths: Array, symbols: Any, tables: Array, start: int) -> int:
    """Return the table's size, or 0 unless its code is complete. Then each entry has been set."""
    words, used, last, longest = np.zeros(_LONGEST + 1, np.int64), 0, 0, 0
    for symbol in range(symbols):
        if lengths[symbol]:
            words[lengths[symbol]] += 1
            used, last, longest = used + 1, symbol, max(longest, lengths[symbol])
    if used == 1:
        tables[start] = last << 8
        return 1
    word = 0
    for length in range(1, _LONGEST + 1):  # From counts to each length's first word.
        word, words[length] = 2 * (word + words[length]), word
    if word != 2 << _LONGEST:
        return 0
    size = root = 1 << min(longest, _ROOT_BITS)
    for at in range(root):
        tables[start + at] = 0
    for symbol in range(symbols):
        length, backwards = lengths[symbol], 0
        for bit in range(length):
            backwards = 2 * backwards + (words[length] >> bit & 1)
        words[length] += 1
        at, stop, step = start + backwards, start + root, 1 << length
        if length > _ROOT_BITS:
            link = start + backwards % root
            if not tables[link]:
                tables[link], size = size << 8 | _LINK, size + _LINKED
            first = start + (tables[link] >> 8)
            at, stop, step = first + (backwards >> _ROOT_BITS), first + _LINKED, step >> _ROOT_BITS
        while length and at < stop:
            tables[at], at = symbol << 8 | length, at + step
    return size


@kernel
def _read_codes(data: Array, at: int, end: int, greens: int, codes: Array, tables: Array) -> int:
    """Give each code the start and the mask of its table. Return the next bit, or -1."""
    lengths, start = np.empty(_MOST_SYMBOLS, np.int64), 0
    for code in range(len(codes)):
        if at > end or start + _MOST_ENTRIES > len(tables):
            return -1
        symbols = (greens, 256, 256, 256, _DISTANCES)[code % _CODES]
        for symbol in range(max(symbols, 256)):
            lengths[symbol] = 0
        bits = _peek(data, at)
        if bits & 1:  # One or two symbols, given outright.
            wide = 8 if bits & 4 else 1
            lengths[bits >> 3 & (1 << wide) - 1], at = 1, at + 3 + wide
            if bits & 2:
                lengths[bits >> 3 + wide & 0xFF], at = 1, at + 8
        else:
            at += 5
            for place in range(4 + (bits >> 1 & 15)):
                lengths[LENGTH_ORDER[place]], at = _peek(data, at) & 7, at + 3
            mask = _fill_table(lengths, np.int64(len(LENGTH_ORDER)), tables, start) - 1
            for symbol in range(len(LENGTH_ORDER)):
                lengths[symbol] = 0
            bits, left, at = _peek(data, at), symbols, at + 1
            if bits & 1:
                wide = 2 + (bits & 14)
                left, at = 2 + (bits >> 4 & (1 << wide) - 1), at + 3 + wide
            if mask < 0 or left > symbols:
                return -1
            symbol, last = 0, 8
            while symbol < symbols and left:
                bits = _peek(data, at)
                entry: Any = np.int64(tables[start + (bits & mask)])
                length, times, left, at = entry >> 8, 1, left - 1, at + (entry & 15)
                if length > _LONGEST:  # Repeats of the last length that was not 0, or of 0.
                    wide, least = (2, 3, 7)[length - 16], (3, 3, 11)[length - 16]
                    times, at = least + (bits >> (entry & 15) & (1 << wide) - 1), at + wide
                    length = last if length == 16 else 0
                if at > end or symbol + times > symbols:
                    return -1
                for _ in range(times):
                    lengths[symbol], symbol = length, symbol + 1
                last = length if length else last
        size = _fill_table(lengths, symbols, tables, start)
        if not size:
            return -1
        codes[code, 0], codes[code, 1] = start, min(size, 1 << _ROOT_BITS) - 1
        start += size
    return at


@inline
def _amount(symbol: int, bits: Any) -> tuple[int, int]:
    """Return the length or distance that a symbol and further bits give, and how many it takes."""
    wide = max(symbol - 2 >> 1, 0)
    least = symbol if symbol < 4 else 2 + (symbol & 1) << wide
    return least + (bits & (1 << wide) - 1) + 1, wide


@inline
def _slot(pixel: Any, cache_bits: int) -> Any:
    argb = pixel & 0xFF00FF00 | pixel >> 16 & 0xFF | (pixel & 0xFF) << 16
    return (0x1E35A7BD * argb & 0xFFFFFFFF) >> 32 - cache_bits


@kernel
def _read_pixels(
    data: Array,
    at: int,
    end: int,
    groups: Array,
    tile_bits: int,
    codes: Array,
    tables: Array,
    cache_bits: int,
    width: int,
    pixels: Array,
) -> int:
    """Return the next bit, or -1."""

    # Helpers outside would count references to the arrays at each call.
    def filled(bits: Any, held: int, byte: int) -> tuple[Any, int, int]:
        """Hold at least 56 bits. Where to load them from is known early, so no pixel waits."""
        return bits | load_word(data, byte) << held, held | 56, byte + (63 - held >> 3)

    def taken(code: Any, bits: Any, held: int) -> tuple[Any, Any, int]:
        entry = tables[code[0] + (bits & code[1])]
        if entry & _LINK:
            entry = tables[code[0] + (entry >> 8) + (bits >> _ROOT_BITS & _LINKED - 1)]
        return np.int64(entry >> 8), bits >> (entry & 63), held - (entry & 63)

    def code_at(number: int) -> tuple[int, int]:
        return codes[number, 0], codes[number, 1]

    cache, done, x, y = np.zeros(1 << _MOST_CACHE_BITS, np.uint32), 0, 0, 0
    bits, held, byte = filled(np.uint64(0), 0, at >> 3)
    bits, held, last = bits >> (at & 7), held - (at & 7), end // 8 + 8
    while done < len(pixels):
        first = _CODES * groups[y >> tile_bits, x >> tile_bits]
        began, stop = done, done + min((x | (1 << tile_bits) - 1) + 1, width) - x
        greens, reds = code_at(first), code_at(first + 1)
        blues, alphas = code_at(first + 2), code_at(first + 3)
        while done < stop and byte <= last:
            bits, held, byte = filled(bits, held, byte)
            green, bits, held = taken(greens, bits, held)
            if green < _COPIES:
                red, bits, held = taken(reds, bits, held)
                blue, bits, held = taken(blues, bits, held)
                alpha = np.int64(tables[alphas[0]] >> 8)
                if alphas[1]:
                    if held < _LONGEST:
                        bits, held, byte = filled(bits, held, byte)
                    alpha, bits, held = taken(alphas, bits, held)
                pixel = red | green << 8 | blue << 16 | alpha << 24
            elif green >= _SLOTS:
                pixel = np.int64(cache[green - _SLOTS])
            else:
                length, used = _amount(green - _COPIES, bits)
                bits, held, byte = filled(bits >> used, held - used, byte)
                symbol, bits, held = taken(code_at(first + 4), bits, held)
                back, used = _amount(symbol, bits)
                bits, held = bits >> used, held - used
                if back > len(_NEAR):
                    back -= len(_NEAR)
                else:
                    back = max(1, _NEAR[back - 1, 0] + _NEAR[back - 1, 1] * width)
                if back > done or done + length > len(pixels):
                    return -1
                for _ in range(length - 1):
                    pixels[done] = pixel = np.int64(pixels[done - back])
                    cache[_slot(pixel, cache_bits)], done = pixel, done + 1
                pixel = np.int64(pixels[done - back])
            pixels[np.uint64(done)] = pixel
            if cache_bits:
                cache[np.uint64(_slot(pixel, cache_bits))] = pixel
            done += 1
        if byte > last:
            return -1
        x += done - began
        while x >= width:
            x, y = x - width, y + 1
    return 8 * byte - held
