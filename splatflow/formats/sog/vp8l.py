"""Decode a lossless WebP (RFC 9649): read its image, and undo its transforms."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from splatflow.core.jit import inline, kernel
from splatflow.formats.sog.vp8l_entropy import Stream, UnreadableError
from splatflow.formats.splat_values import Array

_PREDICTOR, _COLOUR, _LESS_GREEN, _PALETTE = range(4)
_OPAQUE, _ALPHA_AND_GREEN = 0xFF000000, 0xFF00FF00
# As a colour transform: one tile, in which red and blue each get 32/32 of green.
_ALL_GREEN = np.array([[32 << 16 | 32 << 8]], np.uint32), 14


def decode_vp8l(chunk: memoryview) -> Array:
    """Return (height, width) RGBA words, or raise `UnreadableError`."""
    stream, steps = Stream(chunk), dict[int, Callable[[Array], Array]]()
    signature, width, height = stream.take(8), stream.take(14) + 1, stream.take(14) + 1
    has_alpha, version = stream.take(1), stream.take(3)
    if (signature, version) != (0x2F, 0):
        raise UnreadableError
    while stream.take(1):
        if (kind := stream.take(2)) in steps:
            raise UnreadableError
        if kind == _PALETTE:
            colours = stream.image(stream.take(8) + 1, 1)
            bits = sum(colours.size <= most for most in (2, 4, 16))
            steps[kind], width = partial(_from_palette, colours, bits, width), -(-width >> bits)
        else:
            tiles = _ALL_GREEN if kind == _LESS_GREEN else stream.tiles(width, height)
            steps[kind] = partial(_undone, _predict if kind == _PREDICTOR else _recolour, *tiles)
    pixels = stream.image(width, height, is_main=True)
    for step in reversed(steps.values()):
        pixels = step(pixels)
    if not has_alpha:
        pixels |= _OPAQUE
    return pixels


def _undone(undo: Callable[..., None], tiles: Array, bits: int, pixels: Array) -> Array:
    undo(tiles, bits, pixels.shape[1], pixels.reshape(-1))
    return pixels


def _from_palette(steps: Array, bits: int, width: int, pixels: Array) -> Array:
    """Each colour is given as a step from the last, and green holds 2 ** `bits` indices."""
    colours = np.zeros((256, 4), np.uint8)
    colours[: steps.size] = steps.view(np.uint8).reshape(-1, 4).cumsum(axis=0, dtype=np.uint8)
    indices = np.arange(256)[:, None] >> np.arange(0, 8, 8 >> bits) & (1 << (8 >> bits)) - 1
    wide = colours.view(np.uint32)[indices, 0].take(pixels.view(np.uint8)[:, 1::4], axis=0)
    return np.ascontiguousarray(wide.reshape(len(pixels), -1)[:, :width])


@inline
def _signed(word: Any) -> Any:
    return np.int32(np.int8(word))


@kernel
def _recolour(tiles: Array, bits: int, width: int, pixels: Array) -> None:
    for y in range(len(pixels) // width):
        for x in range(0, width, 1 << bits):
            shares, first = tiles[y >> bits, x >> bits], y * width + x
            for at in range(np.uint64(first), np.uint64(first + min(1 << bits, width - x))):
                pixel = pixels[at]
                green = _signed(pixel >> 8)
                red = pixel + (_signed(shares >> 16) * green >> 5) & 0xFF
                more = (_signed(shares >> 8) * green >> 5) + (_signed(shares) * _signed(red) >> 5)
                pixels[at] = pixel & _ALPHA_AND_GREEN | red | ((pixel >> 16) + more & 0xFF) << 16


@inline
def _mean(a: Any, b: Any) -> Any:
    return (a & b) + ((a ^ b) >> 1 & 0x7F7F7F7F)


@inline
def _prediction(mode: int, left: Any, corner: Any, up: Any, ahead: Any) -> Any:
    """From the pixel to the left, and the three above."""
    if mode == 1:
        return left
    if not 11 <= mode <= 13:
        early, middle, late = _mean(left, corner), _mean(left, up), _mean(up, ahead)
        means = _mean(_mean(left, ahead), up), early, middle, _mean(corner, up), late
        return (_OPAQUE, left, up, ahead, corner, *means, _mean(early, late))[mode * (mode < 14)]
    clamped, lean = 0, 0
    for shift in range(0, 32, 8):
        a, b, c = left >> shift & 0xFF, up >> shift & 0xFF, corner >> shift & 0xFF
        mean, lean = a + b >> 1, lean + abs(a - c) - abs(b - c)
        value = a + b - c if mode == 12 else mean + (mean - c + (mean < c) >> 1)
        clamped |= min(max(value, 0), 255) << shift
    return clamped if mode > 11 else left if lean > 0 else up


@inline
def _sum(a: Any, b: Any) -> Any:
    return (a & 0x7F7F7F7F) + (b & 0x7F7F7F7F) ^ (a ^ b) & 0x80808080


@kernel
def _predict(tiles: Array, bits: int, width: int, pixels: Array) -> None:
    def pixel(at: int) -> Any:
        return np.int64(pixels[np.uint64(at)])

    left = _OPAQUE
    for at in range(width):
        pixels[at] = left = _sum(pixel(at), left)
    for y in range(1, len(pixels) // width):
        row = y * width
        pixels[row] = left = _sum(pixel(row), pixel(row - width))
        for x in range(0, width, 1 << bits):
            mode = tiles[y >> bits, x >> bits] >> 8 & 15
            for at in range(row + max(x, 1), row + min(x + (1 << bits), width)):
                up = at - width
                guess = _prediction(mode, left, pixel(up - 1), pixel(up), pixel(up + 1))
                pixels[np.uint64(at)] = left = _sum(pixel(at), guess)
