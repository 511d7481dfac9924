"""Parity with splat-transform."""

import numpy as np
import pytest

import splatflow as sf
from tests.splats.reference import fields, properties, random_cloud, save_ply, tables


def assert_decoded_alike(compressed, peer, folder):
    peer(compressed, folder / "decoded.ply")
    theirs, ours = (
        properties(sf.open_cloud(folder / "decoded.ply")),
        properties(sf.open_cloud(compressed)),
    )
    assert theirs.keys() == ours.keys()
    for name in ours:
        pair = [values[name].astype(np.float64) for values in (ours, theirs)]
        if name == "opacity":  # A full byte is an infinite logit or a large one, as the tool likes.
            pair = [1 / (1 + np.exp(-logit)) for logit in pair]
        np.testing.assert_allclose(*pair, atol=1e-5, rtol=1e-6, err_msg=name)


@pytest.mark.parametrize("coeffs", [0, 15])
def test_the_peer_reads_our_file_as_we_do(coeffs, peer, tmp_path):
    sf.write_cloud(random_cloud(1500, coeffs), tmp_path / "ours.compressed.ply")
    assert_decoded_alike(tmp_path / "ours.compressed.ply", peer, tmp_path)


def test_we_read_the_peers_file_as_it_does(peer, real_data, tmp_path):
    peer(real_data / "splats/train-1000.ply", tmp_path / "theirs.compressed.ply")
    assert_decoded_alike(tmp_path / "theirs.compressed.ply", peer, tmp_path)


def test_we_read_the_older_chunks_as_it_does(peer, real_data, tmp_path):
    assert_decoded_alike(real_data / "splats/angel.compressed.ply", peer, tmp_path)


def test_the_peer_reads_our_standard_ply(peer, tmp_path):
    cloud = random_cloud(300, 8)
    sf.write_cloud(cloud, tmp_path / "ours.ply")
    peer(tmp_path / "ours.ply", tmp_path / "theirs.ply")
    back = sf.open_cloud(tmp_path / "theirs.ply")
    for name in ("position", "sh_dc", "sh_rest"):
        np.testing.assert_array_equal(back[name], cloud[name])
    # The peer holds these in linear units, which costs it the last bits.
    np.testing.assert_allclose(back.log_scale, cloud.log_scale, atol=1e-6)
    np.testing.assert_allclose(back.rotation, cloud.rotation, atol=1e-6)
    np.testing.assert_allclose(sf.opacity(back), sf.opacity(cloud), atol=1e-6)


def test_in_the_peers_order_our_fields_are_within_one_code(peer, tmp_path):
    cloud = random_cloud(3000, 15)
    peer(save_ply(cloud, tmp_path / "scan.ply"), tmp_path / "theirs.compressed.ply")
    theirs = tables(tmp_path / "theirs.compressed.ply")
    # Harmonics depend on no chunk, and 45 random bytes tell a splat from every other.
    row_of = {codes.tobytes(): row for row, codes in enumerate(sf.pack(cloud, order="keep").sh)}
    ours = sf.pack(
        cloud.isel(splat=[row_of[codes.tobytes()] for codes in theirs["sh"]]), order="keep"
    )
    np.testing.assert_allclose(ours.chunks, theirs["chunk"], atol=1e-6)
    for column, widths in enumerate([(11, 10, 11), (2, 10, 10, 10), (11, 10, 11), (8, 8, 8, 8)]):
        difference = fields(ours.vertices[:, column], widths) - fields(
            theirs["vertex"][:, column], widths
        )
        assert abs(difference).max() <= 1
        assert (difference != 0).mean() < 0.001
