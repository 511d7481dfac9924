"""PLY files with plain sizes or opacities, where logs and logits belong."""

import zipfile

import numpy as np
import pytest

import splatflow as sf
from tests.splats.sources.plies import columns_of, save
from tests.support.web_formats import random_block

KINDS = ["sizes", "opacity", "both"]


def linear_ply(path, block, kind, **body):
    block = dict(block)
    if kind != "opacity":
        block["log_scale"] = np.exp(block["log_scale"])
    if kind != "sizes":
        block["opacity_logit"] = 1 / (1 + np.exp(-block["opacity_logit"]))
    return save(path, columns_of(block), **body)


def assert_means(cloud, block):
    np.testing.assert_allclose(cloud.log_scale, block["log_scale"], atol=1e-5)
    np.testing.assert_allclose(sf.opacity(cloud), 1 / (1 + np.exp(-block["opacity_logit"])), 1e-5)


@pytest.mark.parametrize("text", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_they_are_read_as_linear_where_the_values_prove_it(tmp_path, kind, text):
    block = random_block(200)
    assert_means(sf.open_cloud(linear_ply(tmp_path / "a.ply", block, kind, text=text)), block)


def in_units(factor):
    block = random_block(200)
    block["position"] *= factor
    block["log_scale"] += np.float32(np.log(factor))
    return block


def test_centimetres_are_told_by_the_size_of_the_scene(tmp_path):
    assert_means(
        sf.open_cloud(linear_ply(tmp_path / "a.ply", in_units(100), "both")), in_units(100)
    )


def test_logs_that_are_all_positive_in_small_units_stay_logs(tmp_path):
    block = in_units(10_000)
    assert block["log_scale"].min() > 0
    assert_means(sf.open_cloud(save(tmp_path / "a.ply", columns_of(block))), block)


def few():
    return random_block(5)


def one_size():
    return random_block(200) | {"log_scale": np.full((200, 3), -3, "f4")}


def middling():
    return random_block(200) | {"opacity_logit": np.linspace(-1, 1, 200, dtype="f4")}


@pytest.mark.parametrize(
    ("make", "kind"), [(few, "both"), (one_size, "sizes"), (middling, "opacity")]
)
def test_a_file_in_doubt_is_refused_and_the_flag_settles_it(tmp_path, cli, make, kind):
    path = linear_ply(tmp_path / "a.ply", make(), kind)
    outcome = cli("convert", path, tmp_path / "b.zarr")
    assert outcome.status
    assert f"--linear {kind} " in outcome.err
    assert cli("convert", path, tmp_path / "b.zarr", "--linear", kind, "--order=keep").status == 0
    assert_means(sf.open_cloud(tmp_path / "b.zarr"), make())
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(path, "a.ply")
    assert_means(sf.open_cloud(tmp_path / "a.zip", linear=kind), make())
    as_logs = sf.open_cloud(path, linear="none").log_scale
    sizes = make()["log_scale"]
    np.testing.assert_array_equal(as_logs, sizes if kind == "opacity" else np.exp(sizes))
