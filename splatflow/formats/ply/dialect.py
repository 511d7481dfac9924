"""Which properties of a PLY's vertices hold which variable, and what trainers mean by them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from splatflow.core.errors import SplatflowError
from splatflow.core.wording import listed
from splatflow.formats import splat_values
from splatflow.formats.ply.header import Element, Header, properties_by_variable
from splatflow.formats.splat_values import EXCESS, SH_C0, Array, Block, split_opacity

_CLOUDCOMPARE_PREFIX = re.compile(r"\A(?:scalar_)?(?:scal_)?")
_HARMONIC = re.compile(r"f_rest_[0-9]+")
_NORMALS = {"nx", "ny", "nz", "nxx"}
_RGB_NAMES = (
    ["red", "green", "blue"],
    ["diffuse_red", "diffuse_green", "diffuse_blue"],
    ["r", "g", "b"],
)
_WHITE = {"u1": 255.0, "u2": 65535.0, "f2": 1.0, "f4": 1.0, "f8": 1.0}
# With other programs' names too: splats that lack a part must not pass for points.
_SPLATS_ONLY = re.compile(
    r"opacity(_linear)?|(f_dc|f_rest|sh|scale|scaling|rot|rotation|quat)_?([0-9]+|[wxyz])"
)
_RESERVED = (
    *properties_by_variable(0),
    *("splat", "axis", "quat", "channel", "coeff", "keep", "origin", EXCESS),
    *("zarr.json", "splatflow_index", "aux", "con", "nul", "prn"),
)
PLAIN_NAME = re.compile(r"(?!__)\w(?:[\w.+-]{0,98}\w)?", re.ASCII)
MOST_EXTRAS = 1024


@dataclass(frozen=True)
class Dialect:
    properties: dict[str, tuple[int, ...]]
    """The properties of each variable, by their place among those that are not lists."""
    white: float | None
    """If `sh_dc` holds plain colour, the value of white. Of points, only if the type tells."""
    above_one: bool
    """Whether it has `opacity_linear`, which may pass 1."""
    extras: dict[str, int]
    """The file's own properties, by the names of their variables."""
    ignored: tuple[str, ...]
    linear_sizes: bool = False
    linear_opacity: bool = False
    """Whether `opacity` holds the share itself, and not its logit."""

    @property
    def coeffs(self) -> int:
        return len(self.properties.get("sh_rest", ())) // 3

    @property
    def flat(self) -> bool:
        return len(self.properties.get("log_scale", ())) == 2

    @property
    def is_points(self) -> bool:
        """Whether it has only positions and any colours, which stay as the file has them."""
        return "log_scale" not in self.properties

    def interpret(self, raw: Block) -> Block:
        """Turn the float32 columns of each variable, as the file has them, into a block."""
        if self.is_points:
            return raw
        block = dict(raw)
        count = len(raw["position"])
        block["opacity_logit"] = raw["opacity_logit"][:, 0]
        if self.coeffs:
            block["sh_rest"] = raw["sh_rest"].reshape(count, 3, self.coeffs)
        if self.flat:
            block["log_scale"] = np.full((count, 3), -np.inf, np.float32)
            block["log_scale"][:, :2] = raw["log_scale"]
        with np.errstate(all="ignore"):
            if self.linear_sizes:
                sizes = raw["log_scale"].astype(np.float64)
                block["log_scale"] = np.full((count, 3), -np.inf, np.float32)
                block["log_scale"][:, : sizes.shape[1]] = np.log(sizes)
            if self.white:
                colour = raw["sh_dc"].astype(np.float64) / self.white
                block["sh_dc"] = ((colour - 0.5) / SH_C0).astype(np.float32)
            if self.above_one:
                block |= split_opacity(block["opacity_logit"].astype(np.float64))
            elif self.linear_opacity:
                opacity = np.maximum(block["opacity_logit"], 0).astype(np.float64)
                block["opacity_logit"] = splat_values.logit_of(opacity)
            if "filter" in block:
                _fold_filter(block, block.pop("filter"))
        return block


def dialect_of(header: Header, vertex: Element, name: str) -> Dialect:
    """Find the splats' properties by name, or say what the file holds instead."""
    scalars = [prop for prop in vertex.properties if not prop.length_type]
    places: dict[str, list[int]] = {}
    for index, prop in enumerate(scalars):
        places.setdefault(_CLOUDCOMPARE_PREFIX.sub("", prop.name.lower()), []).append(index)
    if is_points := not any(map(_SPLATS_ONLY.fullmatch, places)):
        _refuse_all_but_points(header, vertex, places.keys() >= {*"xyz"}, name)

    harmonics = sum(bool(_HARMONIC.fullmatch(known)) for known in places)
    if harmonics / 3 not in splat_values.COEFFS_BY_DEGREE:
        raise SplatflowError(
            f"{name} has {harmonics} f_rest properties, but harmonics of degree 1 to 4 have 9, "
            "24, 45 or 72. Export it again."
        )
    wanted = properties_by_variable(harmonics // 3)
    del wanted["normal"]
    rgb = next((names for names in _RGB_NAMES if places.keys() >= set(names)), None)
    if places.keys() & wanted["sh_dc"]:
        rgb = None
    wanted["sh_dc"] = rgb or wanted["sh_dc"]
    if "opacity_linear" in places:
        wanted["opacity_logit"] = ["opacity_linear"]
    if "scale_2" not in places:
        wanted["log_scale"].pop()
    if "filter_3d" in places:
        wanted["filter"] = ["filter_3d"]
    reserved = [known for names in wanted.values() for known in names]
    if is_points:
        wanted = {"position": wanted["position"], "sh_dc": rgb or []}
    needed = [known for names in wanted.values() for known in names]
    if missing := [known for known in needed if known not in places]:
        raise SplatflowError(
            f"{name} lacks the splat propert{'ies' if missing[1:] else 'y'} {listed(missing)}. "
            "Export it again with all of its properties."
        )

    def place_of(known: str) -> int:
        # A plain name wins over a prefixed one.
        first, *others = sorted(places[known], key=lambda index: len(scalars[index].name))
        prop = scalars[first]
        if others and scalars[others[0]].name == prop.name:
            raise SplatflowError(f"{name} has the property {prop.name} twice. Export it again.")
        if is_points:
            fits = True
        elif rgb and known in rgb:
            fits = prop.type in _WHITE and prop.type == scalars[places[rgb[0]][0]].type
        else:
            fits = prop.type[0] == "f" or known in wanted["position"]
        if not fits:
            raise SplatflowError(
                f"{name} holds {prop.name} as {np.dtype(prop.type)}, on a scale that it does not "
                "state. Export it with float properties."
            )
        return first

    properties = {key: tuple(map(place_of, names)) for key, names in wanted.items() if names}
    used = {index for indices in properties.values() for index in indices}
    used.update(index for normal in _NORMALS for index in places.get(normal, ()))
    others = {at: prop.name for at, prop in enumerate(scalars) if at not in used}
    extras = usable_extras(others, reserved)
    colour = scalars[properties["sh_dc"][0]].type if rgb else ""
    used.update(extras.values())
    return Dialect(
        properties=properties,
        white=None if is_points and colour != "u1" else _WHITE.get(colour),
        above_one="opacity_linear" in places and not is_points,
        extras=extras,
        ignored=(
            *(prop.name for index, prop in enumerate(scalars) if index not in used),
            *(prop.name for prop in vertex.properties if prop.length_type),
        ),
    )


def usable_extras(names: dict[int, str], taken: Sequence[str]) -> dict[str, int]:
    """Choose the properties whose names suit a variable, and a folder of a store on any system."""
    extras: dict[str, int] = {}
    seen = {*taken, *_RESERVED}
    for index, name in names.items():
        name = _CLOUDCOMPARE_PREFIX.sub("", name)
        if PLAIN_NAME.fullmatch(name) and name.lower() not in seen and len(extras) < MOST_EXTRAS:
            extras[name] = index
            seen.add(name.lower())
    return extras


def _refuse_all_but_points(header: Header, vertex: Element, has_axes: bool, name: str) -> None:
    faces, names = header.element("face") or header.element("tristrips"), listed(vertex.names)
    if faces and faces.count:
        raise SplatflowError(
            f"{name} is a mesh of {vertex.count:,} vertices and {faces.count:,} faces, not "
            f"Gaussian splats: it has {names or 'no properties'}, but no scale_0 or rot_0. Export "
            "the splats themselves from the trainer or scanner app."
        )
    if not has_axes:
        raise SplatflowError(
            f"{name} holds neither splats nor points: it has {names or 'no properties'}, but not "
            "x, y and z. Export it again."
        )


def _fold_filter(block: Block, width: Array) -> None:
    """Widen each splat by Mip-Splatting's filter, and thin it so that its mass stays."""
    variance = np.exp(2 * block["log_scale"].astype(np.float64))
    widened = variance + np.square(width, dtype=np.float64)
    x, y, z = (variance / widened).T
    thinned = split_opacity(splat_values.whole_opacity(block) * np.sqrt(x * y * z))
    log_scale = (0.5 * np.log(widened)).astype(np.float32)
    block["log_scale"] = np.where(width == 0, block["log_scale"], log_scale)
    for name in thinned.keys() & block.keys():
        block[name] = np.where(width[:, 0] == 0, block[name], thinned[name])
