"""The images and the vertex memory that the drawn part of a glTF file needs."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from splatflow.formats.damage import MALFORMED, entry, natural
from splatflow.formats.gltf.buffers import COMPONENT_TYPES
from splatflow.formats.gltf.geometry import Gltf

_WIDTHS = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4, "MAT2": 4, "MAT3": 9, "MAT4": 16}
# In the order of CesiumJS. A viewer that takes one of these never fetches the plain source.
_PREFERRED_SOURCES = ("EXT_texture_webp", "KHR_texture_basisu")
_MIPMAP_FILTERS = (9984, 9985, 9986, 9987)
_MOST_ELEMENTS = 2**32


class ImageUse(NamedTuple):
    number: int | str
    uri: str | None
    view: Any
    """The buffer view that holds it, if it has no URI."""
    mipmapped: bool


def vertex_bytes(gltf: Gltf) -> int:
    """Return the size of the attributes and indices once decompressed, each accessor once."""
    total = 0
    try:
        used = set()
        for primitive in gltf.drawn:
            used.update(primitive["attributes"].values())
            used.add(primitive.get("indices"))
        for index in used - {None}:
            accessor = entry(gltf.json, "accessors", index)
            size = _WIDTHS[accessor["type"]] * COMPONENT_TYPES[accessor["componentType"]].itemsize
            total += min(natural(accessor["count"], "a count"), _MOST_ELEMENTS) * size
    except MALFORMED:
        pass  # A broken accessor of normals or colours leaves the geometry measurable.
    return total


def textures_used(gltf: Gltf) -> list[Any]:
    """Return the textures of the drawn materials. In glTF 1.0, all of them."""
    json = gltf.json
    if isinstance(json.get("textures"), dict):
        return list(json["textures"])
    materials = dict.fromkeys(each["material"] for each in gltf.drawn if "material" in each)
    found = (_texture_indices(entry(json, "materials", index)) for index in materials)
    return list(dict.fromkeys(index for indices in found for index in indices))


def image_of(gltf: Gltf, texture_index: Any) -> ImageUse | None:
    def item(key: str, index: Any) -> Any:
        items = gltf.json.get(key)
        return items[index] if isinstance(items, dict) else entry(gltf.json, key, index)

    texture = item("textures", texture_index)
    extensions = texture.get("extensions", {})
    choices = [*map(extensions.get, _PREFERRED_SOURCES), texture, *extensions.values()]
    source = next((each["source"] for each in choices if each and "source" in each), None)
    if source is None:
        return None
    image = item("images", source)
    sampler = item("samplers", texture["sampler"]) if "sampler" in texture else {}
    mipmapped = sampler.get("minFilter") in _MIPMAP_FILTERS
    if "bufferView" in image:
        return ImageUse(source, None, image["bufferView"], mipmapped)
    return ImageUse(source, "" + image["uri"], None, mipmapped)


def _texture_indices(owner: dict[str, Any]) -> Iterator[Any]:
    """Every extension of materials names a texture as the core does, so none needs listing."""
    for key, value in owner.items():
        if isinstance(value, dict) and key != "extras":
            yield from (value["index"],) if "index" in value else _texture_indices(value)
