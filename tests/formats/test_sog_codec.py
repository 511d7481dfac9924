import copy
import io
import json
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise

import numpy as np
import pytest
from PIL import Image

from splatflow.core.errors import SplatflowError
from splatflow.formats.sog.archive import SogArchive, zip_pieces
from splatflow.formats.sog.codebook import fit_codebook
from splatflow.formats.sog.decode import decode_sog, parse_meta
from splatflow.formats.sog.encode import check_count, encode_sog
from splatflow.formats.sog.noisy_webp import encode_noisy_webp
from splatflow.formats.sog.palette import fit_palette
from splatflow.formats.sog.positions import box_of, log_bounds, position_error
from splatflow.formats.sog.streamed import LeafRows, LodMeta, LodNode, dump_lod_meta, parse_lod_meta
from splatflow.formats.sog.tally import Tally
from splatflow.formats.sog.webp import encode_webp
from tests.support.web_formats import (
    assert_within,
    damaged_copies,
    errors,
    random_block,
    read_by_libwebp,
    with_axes_of,
)

ODD_VALUES = [
    None,
    True,
    -1,
    0,
    3,
    1e300,
    10**400,
    float("nan"),
    "",
    "../x",
    [],
    [[]],
    {},
    [1, 2, 3],
]
BOX = (0.0, 0.0, 0.0), (1.0, 2.0, 3.0)
SCENE = LodMeta(
    2,
    ("0_0/meta.json", "1_0/meta.json"),
    LodNode(
        *BOX,
        children=(
            LodNode(*BOX, lods={0: LeafRows(0, 70, 30), 1: LeafRows(1, 0, 9)}),
            LodNode(*BOX, lods={0: LeafRows(0, 0, 70)}),
        ),
    ),
    comments=("epsg 32651",),
)


def decoded(files, variables=None):
    return decode_sog(parse_meta(files["meta.json"], "scan.sog"), files.__getitem__, variables)


def zip_files(files):
    return b"".join(zip_pieces(files.items()))


def edited(files, edit):
    meta = json.loads(files["meta.json"])
    edit(meta)
    return {**files, "meta.json": json.dumps(meta).encode()}


def with_each_field_odd(value):
    """Yield copies of a JSON value, each with one field replaced."""
    keys = list(value) if isinstance(value, dict) else range(min(len(value), 2))
    for key in keys:
        nested = with_each_field_odd(value[key]) if isinstance(value[key], dict | list) else []
        for odd in [*ODD_VALUES, *nested]:
            changed = copy.copy(value)
            changed[key] = odd
            yield changed


@pytest.fixture(scope="module")
def files():
    return encode_sog(random_block(40, 3))


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("count", [1, 2, 1024])
def test_round_trip_is_within_half_a_step(version, count):
    block = random_block(count, 8)
    found = decoded(encode_sog(block, version=version))
    limits = {"position": 2e-4, "log_scale": 0.1, "rotation": 0.011, "sh_dc": 0.04, "sh_rest": 0.01}
    assert_within(found, block, {**limits, "opacity_logit": 1 / 510 if version == 2 else 1 / 204})
    assert (
        np.abs(found["position"] - block["position"])
        <= position_error(log_bounds(box_of(block["position"])))
    ).all()


@pytest.mark.parametrize(("version", "step"), [(2, 1 / 127.5 / 2**0.5), (3, np.pi / 254)])
def test_a_needle_points_truer_than_a_sphere_and_neither_turns_past_the_bound(version, step):
    def tilt(log_scale):
        block = random_block(5000)
        block["log_scale"][:] = log_scale
        found = with_axes_of(decoded(encode_sog(block, version=version)), block)["rotation"]
        true = block["rotation"] / np.linalg.norm(block["rotation"], axis=1, keepdims=True)
        assert np.linalg.norm(np.abs(found) - np.abs(true), axis=1).max() < 3**0.5 * step * 1.01
        axes = [
            [1 - 2 * (y * y + z * z), 2 * (x * y + w * z), 2 * (x * z - w * y)]
            for w, x, y, z in (found.T, true.T)
        ]
        return np.mean(np.subtract(*axes) ** 2)

    assert tilt([-2, -6, -6]) < 0.7 * tilt([-2, -2, -2])


def test_position_error_is_a_tight_bound_far_from_the_origin():
    block = random_block(5000)
    block["position"] = block["position"] * np.float32([300, 1, 0]) + np.float32([0, 9000, 7])
    moved = np.abs(decoded(encode_sog(block))["position"] - block["position"]).max(axis=0)
    bound = position_error(log_bounds(box_of(block["position"])))
    assert (moved <= bound).all()
    assert moved[0] > 0.8 * bound[0]


def test_colour_survives_under_no_opacity_and_flat_splats_stay_flat():
    block = random_block(60)
    block["opacity_logit"][:] = [-np.inf, np.inf] * 30
    block["log_scale"][::3, 2] = -np.inf
    found = decoded(encode_sog(block))
    assert (found["log_scale"][::3, 2] <= -30).all()
    found["log_scale"][::3, 2] = -np.inf
    worst = errors(found, block)
    assert max(worst["log_scale"], worst["sh_dc"], worst["opacity_logit"]) < 1e-3


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("position", np.inf),
        ("log_scale", np.inf),
        ("log_scale", np.nan),
        ("rotation", 0),
        ("sh_dc", -np.inf),
        ("opacity_logit", np.nan),
        ("sh_rest", np.nan),
    ],
)
def test_an_invalid_splat_never_reaches_a_codebook(name, value):
    block = random_block(20, 3)
    block[name][7] = value
    with pytest.raises(SplatflowError, match=f"invalid {name}"):
        encode_sog(block)


def test_too_many_splats_name_the_limit_and_a_format():
    with pytest.raises(SplatflowError, match=r"268,304,400 splats, not 300,000,000.*lod-meta"):
        check_count(300_000_000)


def test_codebook_nears_the_least_possible_error_despite_outliers():
    values = np.random.default_rng(0).normal(size=(100_000, 3)).astype(np.float32)
    values[0] = 1e30, -1e6, 40
    book, codes = fit_codebook(values, np.ones(len(values), np.float32))
    # The high-resolution limit for a unit normal distribution.
    least = np.sqrt(3) * np.pi / 2 / 256**2
    assert np.mean((book[codes] - values)[1:] ** 2) < 1.2 * least
    np.testing.assert_array_equal(book[codes[0]], values[0])


def test_thrift_nears_the_least_error_for_its_entropy():
    values = np.random.default_rng(0).laplace(size=(100_000, 3)).astype(np.float32)

    block = {name: at[[0] * len(values)] for name, at in random_block(1).items()}

    def over_least(found):
        shares = np.unique(found, return_counts=True)[1] / found.size
        # Even steps are the best for an entropy, and this distribution's own is log(2e).
        step = 2 * np.e * np.exp(shares @ np.log(shares))
        return np.mean((found - values) ** 2) / (step**2 / 12)

    book, codes = fit_codebook(values, np.ones(len(values), np.float32))
    thrifty = decoded(encode_sog(block | {"sh_dc": values}))["sh_dc"]
    assert over_least(thrifty) < 1.3 < 1.4 < over_least(book[codes])


def test_a_tally_is_the_same_in_any_order_and_parts_and_leaves_out_the_invalid():
    def tally(rows):
        (found := Tally()).add(block, rows)
        return found

    block, rows = random_block(3000), np.arange(3000, dtype=np.uint32)
    block["log_scale"][5, 1], block["opacity_logit"][6] = -np.inf, np.inf
    whole = tally(rows[4:])
    block["position"][0], block["sh_dc"][1, 2], block["rotation"][2] = 1e9, np.inf, 0
    block["log_scale"][0, 0] = block["opacity_logit"][3] = np.nan
    parts = np.split(np.random.default_rng(0).permutation(rows), [1, 700])
    joined = Tally.joined([tally(part) for part in parts])
    np.testing.assert_equal(vars(joined), vars(whole))
    assert whole.splats == 2996
    assert whole.box.tolist() == [
        end(block["position"][4:], 0).tolist() for end in (np.min, np.max)
    ]


def test_encoding_a_decoded_file_keeps_its_codebooks_and_palette():
    first = decoded(encode_sog(random_block(3000, 8)))
    worst = errors(decoded(encode_sog(first)), first)
    assert worst["log_scale"] == worst["sh_dc"] == worst["sh_rest"] == worst["opacity_logit"] == 0


def test_palette_is_as_good_as_exhaustive_k_means():
    rng = np.random.default_rng(0)
    points = (rng.laplace(size=(4096, 24)) * 0.8 ** np.arange(24)).astype(np.float32)
    centres = points[:512].copy()
    for _ in range(10):
        nearest = ((centres**2).sum(axis=1) - 2 * points @ centres.T).argmin(axis=1)
        for label in np.unique(nearest):
            centres[label] = points[nearest == label].mean(axis=0)
    entries, labels = fit_palette(points, np.ones(len(points), np.float32), 512)
    assert len(entries) == 512
    assert ((entries[labels] - points) ** 2).sum() < ((centres[nearest] - points) ** 2).sum()


def test_labels_cost_little_where_each_splat_has_an_entry_of_its_own():
    block = random_block(1024, 3)
    files = encode_sog(block, runs=[0, 1024])
    assert len(files["shN_labels.webp"]) < 1024 / 2
    found = decoded(files)
    own, given = (at["sh_rest"][np.argsort(at["position"].sum(axis=1))] for at in (found, block))
    assert np.median(abs(own - given)) < 0.01


def test_palette_favours_the_splats_that_show():
    block = random_block(1500, 3)
    block["opacity_logit"][:] = [4, -4] * 750
    error = (decoded(encode_sog(block))["sh_rest"] - block["sh_rest"]) ** 2
    assert error[::2].mean() < error[1::2].mean() / 10


def test_only_the_images_of_the_wanted_variables_are_read(files):
    few = {name: files[name] for name in ("meta.json", "scales.webp")}
    np.testing.assert_array_equal(
        decoded(few, ["log_scale"])["log_scale"], decoded(files)["log_scale"]
    )


def test_version_3_labels_have_a_third_byte():
    def webp(pixels):
        Image.fromarray(pixels).save(out := io.BytesIO(), "WEBP", lossless=True)
        return out.getvalue()

    files = encode_sog(random_block(1, 3), version=3)
    files = edited(files, lambda meta: meta["shN"].update(count=65600, codebook=list(range(256))))
    centroids = np.zeros((1025, 192, 3), np.uint8)
    centroids[1024, 6:9] = np.arange(9).reshape(3, 3)
    files["shN_centroids.webp"] = webp(centroids)
    files["shN_labels.webp"] = webp(np.uint8([[[2, 0, 1]]]))
    assert decoded(files)["sh_rest"].tolist() == [[[0, 3, 6], [1, 4, 7], [2, 5, 8]]]


def test_a_null_first_entry_is_taken_as_viewers_take_it(files):
    book = [None, *range(1, 256)]
    meta = edited(files, lambda meta: meta["scales"].update(codebook=book))["meta.json"]
    assert parse_meta(meta, "x").codebooks["scales"][0] == pytest.approx(1 - 254 / 255)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda meta: meta.update(version=4), "SOG version 4, and only versions 1 to 3"),
        (lambda meta: meta.pop("means"), "is JSON, but not SOG"),
        (lambda meta: meta.update(count=10**8), r"8 × 8 pixels, where 100,000,000 are promised"),
        (lambda meta: meta["shN"].update(count=2), "uses entry 31 of its palette, which has 2"),
        (lambda meta: meta["shN"].update(bands=2), "in rows of 512"),
        (lambda meta: meta["sh0"].update(codebook=[0]), "of its sh0 codebook, which has 1"),
        (lambda meta: meta["quats"].update(files=["../q.webp"]), "no file in its folder"),
        (lambda meta: meta["quats"].update(files=["/q.webp"]), "no file in its folder"),
    ],
)
def test_a_wrong_field_is_named(files, edit, message):
    with pytest.raises(SplatflowError, match=message):
        decoded(edited(files, edit))


def test_an_image_far_larger_than_its_count_is_not_unpacked(files):
    Image.new("RGB", (1000, 1000)).save(out := io.BytesIO(), "WEBP", lossless=True, method=0)
    with pytest.raises(SplatflowError, match=r"1,000 × 1,000 pixels, past the limit of 65,696"):
        decoded({**files, "quats.webp": out.getvalue()})


def test_any_field_of_any_type_gives_splats_or_an_error(files):
    extras = {"opacity": {"max": 2}, "blind": [{"files": ["b"], "fields": [{"name": "id"}]}]}
    meta = {**json.loads(files["meta.json"]), **extras, "model": "2dgs", "comments": ["a"]}
    refused = 0
    for odd in with_each_field_odd(meta):
        try:
            block = decode_sog(
                parse_meta(json.dumps(odd).encode(), "x"), lambda n: files.get(n, b"")
            )
            assert not any(np.isnan(values).any() for values in block.values())
        except SplatflowError:
            refused += 1
    assert refused > 300


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_damaged_archive_gives_the_same_splats_or_an_error(files, method):
    with zipfile.ZipFile(out := io.BytesIO(), "w", method) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    for data in damaged_copies(out.getvalue(), 400):
        with suppress(SplatflowError):
            archive = SogArchive(io.BytesIO(data), "x")
            block = decode_sog(archive.meta(), lambda name, at=archive: at.read(name, 10**6))
            assert_within(block, decoded(files), 0)


def test_a_damaged_image_gives_splats_or_an_error(files):
    for data in damaged_copies(files["sh0.webp"], 300):
        with suppress(SplatflowError):
            assert decoded({**files, "sh0.webp": data}, ["sh_dc"])["sh_dc"].shape == (40, 3)


def test_an_archive_holds_no_time(files):
    entries = zipfile.ZipFile(io.BytesIO(zip_files(files))).infolist()
    assert {entry.date_time for entry in entries} == {(1980, 1, 1, 0, 0, 0)}


def test_a_tree_round_trips_and_gives_each_level_in_file_order():
    assert parse_lod_meta(dump_lod_meta(SCENE), "x") == SCENE
    assert SCENE.counts == [100, 9]
    assert [SCENE.runs(0), SCENE.runs(1)] == [[LeafRows(0, 0, 100)], [LeafRows(1, 0, 9)]]


def test_a_tree_with_any_field_of_any_type_gives_a_scene_or_an_error():
    for odd in with_each_field_odd(json.loads(dump_lod_meta(SCENE))):
        with suppress(SplatflowError):
            scene = parse_lod_meta(json.dumps(odd).encode(), "x")
            assert all(run.file < len(scene.filenames) for run in scene.runs(0))


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("counts", [100, 10], r"must be what its tree holds, \[100, 9\]"),
        ("version", 2, "only version 1"),
        ("lodLevels", 1, "a node has level '1', but lodLevels is 1"),
        ("filenames", ["a", "https://elsewhere.test/b"], "no file in its folder"),
    ],
)
def test_a_wrong_field_of_a_tree_is_named(field, value, message):
    meta = {**json.loads(dump_lod_meta(SCENE)), field: value}
    with pytest.raises(SplatflowError, match=message):
        parse_lod_meta(json.dumps(meta).encode(), "x")


def images():
    random = np.random.default_rng(0)
    noise = random.integers(256, size=(37, 529, 4), dtype=np.uint8)
    grey = noise[..., :1] + noise // 64
    # Counts that halve would make codes longer than the format allows.
    skewed = random.geometric(0.5, (600, 600, 4)).astype(np.uint8)
    drifting = [at.cumsum(axis=1, dtype=np.uint8) for at in (noise // 64, grey)]
    return [noise, grey, skewed, *drifting, noise & 1, noise * 0 + 7, noise[:1, :1].copy()]


@pytest.mark.parametrize("rgba", images())
def test_libwebp_reads_our_images_and_writes_them_no_smaller(rgba):
    data = encode_noisy_webp(pixels := rgba.view("<u4")[..., 0])
    np.testing.assert_array_equal(read_by_libwebp(data), rgba)
    assert len(data) <= 1.05 * len(encode_webp(pixels)) + 600


def test_pixels_of_few_values_take_their_joint_entropy():
    random = np.random.default_rng(0)
    pixels = random.integers(2**32, size=8, dtype="<u4")[random.integers(8, size=(100, 200))]
    data = encode_noisy_webp(pixels)
    assert read_by_libwebp(data).tobytes() == pixels.tobytes()
    assert 8 * len(data) < 3.2 * pixels.size


@pytest.mark.parametrize("width", [4, 8, 200, 9000])
def test_bands_of_a_kind_pay_only_for_their_own_values(width):
    kinds = np.array([7, 7, 7, 2, 5, 2, 2, 0, 0, 0])
    masks = np.repeat(0x010101 * (255 >> kinds << kinds), 4)[:, None].astype("<u4")
    pixels = np.random.default_rng(0).integers(2**24, size=(40, width), dtype="<u4") & masks
    data = encode_noisy_webp(pixels, kinds)
    assert read_by_libwebp(data).tobytes() == pixels.tobytes()
    assert len(data) < 3 * np.mean(8 - kinds) * pixels.size / 8 + 700


@pytest.mark.parametrize("version", [2, 3])
def test_a_file_that_is_written_again_keeps_its_shapes(version):
    first = decoded(encode_sog(random_block(500), version=version))
    worst = errors(decoded(encode_sog(first, version=version)), first)
    assert worst["log_scale"] == 0
    assert np.sort(abs(decoded(encode_sog(first, version=version))["rotation"])) == pytest.approx(
        np.sort(abs(first["rotation"])), abs=1e-6
    )


def test_the_third_axis_of_2dgs_stays_third_however_thick_it_is():
    block = random_block(300)
    found = decoded(encode_sog(block, model="2dgs"))
    assert found["log_scale"][:, 2] == pytest.approx(block["log_scale"][:, 2], abs=0.1)
    assert errors(found, block)["rotation"] < 0.011


def test_reordering_keeps_each_splat_in_its_run_and_saves_bytes():
    block, runs = random_block(12_000, 3), [0, 1, 700, 12_000]
    block["position"] = block["position"][np.lexsort(block["position"].T // 2)]
    plain, tight = encode_sog(block), encode_sog(block, runs=runs)
    before, after = (
        np.hstack([at.reshape(12_000, -1) for at in decoded(files).values()])
        for files in (plain, tight)
    )
    for start, stop in pairwise(runs):
        assert sorted(map(bytes, after[start:stop])) == sorted(map(bytes, before[start:stop]))
    assert len(zip_files(tight)) < 0.995 * len(zip_files(plain))


def test_threads_change_no_byte():
    block = random_block(70_000, 3)
    with ThreadPoolExecutor(3) as pool:
        assert encode_sog(block, runs=[0, 70_000], each=pool.map) == encode_sog(
            block, runs=[0, 70_000]
        )
