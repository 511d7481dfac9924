"""Splats as `KHR_gaussian_splatting` holds them: in plain attributes, or as one SPZ."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from splatflow.formats import splat_values
from splatflow.formats.colour_space import linear_of
from splatflow.formats.damage import DamagedError
from splatflow.formats.gltf.container import glb_frame
from splatflow.formats.splat_values import SH_C0, Array, Block, coeffs_of, to_bytes

EXTENSION = "KHR_gaussian_splatting"
SPZ_EXTENSION = "KHR_gaussian_splatting_compression_spz_2"
MOST_COEFFS = 15

_FLOAT, _BYTE, _VERTEX_TARGET = 5126, 5121, 34962
_TYPES = {1: "SCALAR", 3: "VEC3", 4: "VEC4"}
_DC = "SH_DEGREE_0_COEF_0"
_REST = [f"SH_DEGREE_{band}_COEF_{n}" for band in range(1, 5) for n in range(2 * band + 1)]
_WIDTHS = {"POSITION": 3, "COLOR_0": 4, "ROTATION": 4, "SCALE": 3, "OPACITY": 1, _DC: 3}
_SETTINGS = {"kernel": "ellipse", "colorSpace": "srgb_rec709_display"}
# COLOR_0 is linear, whatever the splats' colour space.
_LINEAR_BYTES = to_bytes(255 * linear_of(np.arange(256) / 255))
# Rounding may leave an opacity this far outside 0 to 1.
_OPACITY_SLACK = 1e-3


class DraftUnits(NamedTuple):
    """Whether scales are logs and opacities logits, as in earlier drafts of the extension."""

    log_scales: bool
    opacity_logits: bool

    @classmethod
    def of(cls, scales: Array, opacities: Array) -> "DraftUnits":
        """Judge by samples of the two attributes."""
        return cls(bool((scales < 0).mean() > 0.5), _has_logits(opacities))


def row_widths(coeffs: int) -> list[int]:
    """Return the bytes a splat of each table of a plain file."""
    return [4 if name == "COLOR_0" else 4 * width for name, width in _widths(coeffs).items()]


def encode_tables(block: Block) -> list[Array]:
    """Return a table for each attribute of valid splats."""
    opacity = splat_values.opacity_of(block["opacity_logit"])[:, None]
    with np.errstate(over="ignore"):
        srgb = to_bytes(np.hstack([block["sh_dc"] * SH_C0 + 0.5, opacity]) * 255)
        colour = np.hstack([_LINEAR_BYTES[srgb[:, :3]], srgb[:, 3:]])
        scale = np.exp(block["log_scale"].astype(np.float64)).clip(max=np.finfo(np.float32).max)
    rotation = splat_values.unit_quaternions(block["rotation"])[:, [1, 2, 3, 0]]
    rest = [block["sh_rest"][:, :, index] for index in range(coeffs_of(block))]
    floats = (block["position"], rotation, scale, opacity, block["sh_dc"], *rest)
    position, *others = (np.ascontiguousarray(values, "<f4") for values in floats)
    return [position, colour, *others]


def plain_frame(
    count: int, coeffs: int, box: Array, shift: Sequence[float], extras: Any
) -> tuple[bytes, bytes]:
    """Return what goes around the tables."""
    attributes, accessors = _attributes(_widths(coeffs), count, box)
    views, size = [], 0
    for number, width in enumerate(row_widths(coeffs)):
        accessors[number]["bufferView"] = number
        place = {"byteOffset": size, "byteLength": count * width, "target": _VERTEX_TARGET}
        views.append({"buffer": 0, **place})
        size += count * width
    primitive = {"mode": 0, "attributes": attributes, "extensions": {EXTENSION: _SETTINGS}}
    members = {"extensionsUsed": [EXTENSION], "accessors": accessors, "bufferViews": views}
    asset = {"version": "2.0", "generator": "splatflow", "extras": extras}
    node = {"translation": shift} if any(shift) else {}
    return glb_frame(primitive, node, members | {"asset": asset}, size)


def packed_frame(
    count: int, coeffs: int, box: Array, centre: Sequence[float], size: int
) -> tuple[bytes, bytes]:
    """Return what goes around an SPZ of `size` bytes, whose positions are about `centre`."""
    # CesiumJS tells the degree by counting names, and with the base colour's it finds none.
    listed = {name: width for name, width in _widths(coeffs).items() if name != _DC}
    attributes, accessors = _attributes(listed, count, box)
    settings = _SETTINGS | {"extensions": {SPZ_EXTENSION: {"bufferView": 0}}}
    primitive = {"mode": 0, "attributes": attributes, "extensions": {EXTENSION: settings}}
    members = {
        "extensionsUsed": [EXTENSION, SPZ_EXTENSION],
        "extensionsRequired": [EXTENSION, SPZ_EXTENSION],
        "accessors": accessors,
        "bufferViews": [{"buffer": 0, "byteLength": size}],
    }
    # CesiumJS places splats by a node's matrix alone.
    matrix = [1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 0, *centre, 1]
    return glb_frame(primitive, {"matrix": matrix} if any(centre) else {}, members, size)


def spz_view(primitive: Mapping[str, Any]) -> Any:
    """Return the number of the buffer view that holds a primitive's SPZ, or None."""
    extensions = primitive.get("extensions", {})
    inner = extensions.get(EXTENSION, {}).get("extensions", {})
    found = (
        settings["bufferView"] for name, settings in (inner | extensions).items() if _is_spz(name)
    )
    return next(found, None)


def splat_accessors(primitive: Mapping[str, Any]) -> dict[str, Any]:
    """Return the accessors that `decode_tables` needs, by name. Without splats there are none."""
    found = {
        name.removeprefix(f"{EXTENSION}:").removeprefix("_"): index
        for name, index in primitive["attributes"].items()
    }
    if not ({"SCALE", "ROTATION"} <= found.keys() or EXTENSION in primitive.get("extensions", ())):
        return {}
    coeffs = max(
        n for n in splat_values.COEFFS_BY_DEGREE if all(name in found for name in _REST[:n])
    )
    has_own_colour = "OPACITY" in found and _DC in found
    optional = {"OPACITY", _DC, *(["COLOR_0"] if has_own_colour else [])}
    for name in _WIDTHS:
        if name not in found and name not in optional:
            raise DamagedError(f"has splats with no attribute {name}")
    unused = {"COLOR_0"} if has_own_colour else set()
    return {name: found[name] for name in _widths(coeffs) if name in found and name not in unused}


def width_of(name: str, accessor: Mapping[str, Any]) -> int:
    widths = _WIDTHS | {"indices": 1}
    width = 3 if (name, accessor["type"]) == ("COLOR_0", "VEC3") else widths.get(name, 3)
    if accessor["type"] != _TYPES[width]:
        raise DamagedError(f"has {accessor['type']!r:.20} for {name}, not {_TYPES[width]}")
    return width


def decode_tables(tables: Mapping[str, Array], drafts: DraftUnits) -> Block:
    """Take float32 tables of the same rows, by the names of `splat_accessors`."""
    colour, scale = tables.get("COLOR_0", np.empty((0, 0))), tables["SCALE"]
    opacity = tables.get("OPACITY", colour[:, 3:])
    opacity = opacity[:, 0].astype(np.float64) if opacity.size else np.ones(len(scale))
    if _has_logits(opacity) and not drafts.opacity_logits:
        raise DamagedError("has a few opacities outside 0 to 1, among others that are no logits")
    with np.errstate(all="ignore"):
        block = {
            "position": tables["POSITION"],
            "log_scale": scale if drafts.log_scales else np.log(np.abs(scale), dtype=np.float64),
            "rotation": tables["ROTATION"][:, [3, 0, 1, 2]],
            "sh_dc": tables[_DC] if _DC in tables else (colour[:, :3] - 0.5) / SH_C0,
            "opacity_logit": opacity
            if drafts.opacity_logits
            else splat_values.logit_of(opacity.clip(0, 1)),
        }
    if rest := [tables[name] for name in _REST if name in tables]:
        block["sh_rest"] = np.stack(rest, axis=2)
    return {name: np.ascontiguousarray(values, np.float32) for name, values in block.items()}


def is_linear(primitive: Mapping[str, Any]) -> bool:
    """Whether a primitive's colours are linear, and not sRGB as those of a cloud are."""
    settings = primitive.get("extensions", {}).get(EXTENSION, {})
    return str(settings.get("colorSpace")).startswith("lin")


def unknown_kernel(primitive: Mapping[str, Any], required: Sequence[str]) -> str | None:
    """Return a kernel for which the ellipse may stand in, or refuse one that is required."""
    kernel = primitive.get("extensions", {}).get(EXTENSION, {}).get("kernel", "ellipse")
    needed = [name for name in required if name != EXTENSION and not _is_spz(name)]
    if kernel != "ellipse" and needed:
        raise DamagedError(
            f"has splats of the kernel {kernel!r:.40}, and requires {needed[0]!s:.60}: only the "
            "kernel 'ellipse' can be read"
        )
    return None if kernel == "ellipse" else f"{kernel!r:.40}"


def coeffs_among(names: Any) -> int:
    return sum(name in names for name in _REST)


def _is_spz(extension: str) -> bool:
    return "spz" in extension and "gaussian_splat" in extension


def _has_logits(opacities: Array) -> bool:
    return bool((np.abs(opacities - 0.5) > 0.5 + _OPACITY_SLACK).any())


def _widths(coeffs: int) -> dict[str, int]:
    return _WIDTHS | dict.fromkeys(_REST[:coeffs], 3)


def _attributes(
    widths: Mapping[str, int], count: int, box: Array
) -> tuple[dict[str, int], list[dict[str, Any]]]:
    attributes, accessors = {}, []
    for number, (name, width) in enumerate(widths.items()):
        attributes[name if name in ("POSITION", "COLOR_0") else f"{EXTENSION}:{name}"] = number
        accessors.append({"componentType": _FLOAT, "count": count, "type": _TYPES[width]})
    accessors[0] |= {"min": box[0].tolist(), "max": box[1].tolist()}
    accessors[1] |= {"componentType": _BYTE, "normalized": True}
    return attributes, accessors
