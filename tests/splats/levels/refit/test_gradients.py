"""The fitting's pictures against the renderer's, and its gradients against finite differences."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import splatflow as sf
from splatflow.core.lanes import LANES, aligned
from splatflow.splats.levels.refit import projection, raster
from splatflow.splats.levels.refit.painter import Painter
from splatflow.splats.levels.refit.table import COLOUR, HARMONICS, Units, block_of, table_of
from splatflow.splats.levels.refit.viewing import Lens
from splatflow.splats.render.camera import axes_towards
from tests.splats.levels.scenes import cloud_of, covariances, opacity

pytestmark = pytest.mark.slow

SIDE, ZOOM, EYE = 64, 640.0, np.array([60.0, -45.0, 130.0])
AXES = axes_towards("-y", -EYE)


def splats(count, seed, coeffs=0):
    rng = np.random.default_rng(seed)
    block = {
        "position": rng.uniform(-6, 6, (count, 3)),
        "log_scale": rng.uniform(-1.2, 0.7, (count, 3)),
        "rotation": rng.normal(size=(count, 4)),
        "sh_dc": rng.uniform(-1, 1, (count, 3)),
        "opacity_logit": rng.uniform(-1, 2.5, count),
    }
    block |= {"sh_rest": rng.uniform(-0.05, 0.05, (count, 3, coeffs))} if coeffs else {}
    return {name: np.float32(values) for name, values in block.items()}


def lens(mode="", blur=0.3):
    vectors = (tuple(map(float, row)) for row in (*AXES, EYE))
    return Lens(*vectors, ZOOM, SIDE / 2, SIDE / 2, 2, 2, blur, 0.0, 1e6, mode == "mip")


def painter(block, mode="", halo=None):
    return Painter(block, halo, Units(np.zeros(3), 1.0, mode == "2dgs"))


def pixels(picture):
    tiles = picture.samples.reshape(2, 2, 8, 8, raster.PLANES, 4, 4)
    return tiles.transpose(0, 2, 5, 1, 3, 6, 4).reshape(SIDE, SIDE, -1) / 255


@pytest.mark.parametrize(
    ("mode", "coeffs", "gain", "growth"),
    [("", 24, 1, 0), ("mip", 0, 1, -1.5), ("2dgs", 3, 1, 0), ("", 0, 4, 0), ("", 0, 1, 1)],
    ids=["harmonics", "mip", "discs", "brighter than white", "too wide to list at once"],
)
def test_a_picture_is_the_renderers(mode, coeffs, gain, growth):
    block = splats(150, 0, coeffs)
    block["sh_dc"] *= gain
    block["log_scale"] += growth
    cloud = cloud_of(block).assign_attrs({"render_mode": mode} if mode else {})
    view = {"eye": EYE, "target": (0, 0, 0), "fov": 2 * np.degrees(np.arctan(SIDE / 2 / ZOOM))}
    expected = sf.render(cloud, size=SIDE, up="-y", background="#000000", **view)
    seen = lens(mode, 0.1 if mode == "mip" else 0.3)._replace(most_variance=SIDE**2 / 8)
    found = pixels(painter(block, mode).record(seen))
    assert expected.alpha.mean() > 0.05
    assert abs(found[..., :3] - expected.colour.values).max() < 0.012
    assert abs(1 - found[..., 3] - expected.alpha.values).max() < 0.012


def nudged(block, row, line, step):
    """Move one splat along one line of the gradient, by scipy's rotations."""
    block = {name: values.copy() for name, values in block.items()}
    turn = Rotation.from_quat(block["rotation"][row], scalar_first=True)
    along = step * np.eye(3)[line % 3]
    if line < projection.GROW:
        block["position"][row] += turn.apply(along)
    elif line < projection.TURN:
        block["log_scale"][row] += along
    elif line < projection.FADE:
        block["rotation"][row] = (turn * Rotation.from_rotvec(along)).as_quat(scalar_first=True)
    elif line == projection.FADE:
        opacity = np.exp(step) / (1 + np.exp(-block["opacity_logit"][row]))
        block["opacity_logit"][row] = np.log(opacity / (1 - opacity))
    else:
        block["sh_dc"][row, line - projection.TINT] += step / 0.28209479
    return block


def plain_error(block, mode, blur, target, masks=None):
    """Return half the squared error in float64, and where each splat shows.

    Given those `masks`, it is smooth. They also fix the order, and each footprint's scale.
    """
    local = (block["position"] - EYE) @ AXES.T
    spot = np.stack(np.meshgrid(*[np.arange(SIDE) + 0.5 - SIDE / 2] * 2), axis=-1)
    colour, clear, found = np.zeros((SIDE, SIDE, 3)), np.ones((SIDE, SIDE)), {}
    flat = block["log_scale"] - [0, 0, 99 * (mode == "2dgs")]
    shapes, opacities = covariances(block | {"log_scale": flat}), opacity(block)
    for row in masks or local[:, 2].argsort():
        x, y, z = local[row]
        slopes = ZOOM / z * np.array([[1, 0, -x / z], [0, 1, -y / z]]) @ AXES
        slopes, shows = masks[row] if masks else (slopes, None)
        sharp = slopes @ shapes[row] @ slopes.T
        blurred, offset = sharp + blur * np.eye(2), spot - ZOOM * local[row, :2] / z
        squares = (offset @ np.linalg.inv(blurred) * offset).sum(axis=-1)
        alpha = opacities[row] * (np.exp(-squares / 2) - np.exp(-4)) / (1 - np.exp(-4))
        alpha *= np.sqrt(np.linalg.det(sharp) / np.linalg.det(blurred)) if mode == "mip" else 1
        found[row] = slopes, (alpha > 1 / 255 if shows is None else shows)
        weight = alpha * found[row][1] * clear
        colour += weight[..., None] * (0.5 + 0.28209479 * block["sh_dc"][row])
        clear -= weight
    leak = (clear - target[..., 3])[..., None]
    errors = (
        colour - target[..., :3] + grey * leak for grey in 0.5 + np.sqrt(0.12) * np.array([-1, 1])
    )
    return sum((error**2).sum() for error in errors) / 4, found


@pytest.mark.parametrize(("mode", "blur"), [("", 0.3), ("mip", 6.0), ("2dgs", 0.3)])
def test_gradients_match_finite_differences(mode, blur):
    block, halo, step = splats(LANES, 1), splats(6, 2), 1e-5
    target = painter(splats(60, 3), mode).record(lens(mode, blur))
    own = painter(block, mode, halo)
    error = own.draw(target, raster.DIFFERENTIATE) / 2
    projection.pull_back(own.table, 0, target.lens, own.footprints, own.sums, own.lines)

    both = {name: np.float64([*block[name], *halo[name]]) for name in block}
    expected, masks = plain_error(both, mode, blur, wanted := pixels(target))
    assert error == pytest.approx(expected, rel=0.002)

    def slope(row, line):
        moved = nudged(both, row, line, step)
        return (plain_error(moved, mode, blur, wanted, masks)[0] - expected) / step

    for line, slopes in enumerate(own.lines.reshape(-1, LANES)[: projection.SLOPES, ::3]):
        differences = np.array([slope(row, line) for row in range(0, LANES, 3)])
        assert abs(slopes - differences).max() <= 0.01 * abs(differences).max() + 1e-6, line


def test_harmonics_step_down_their_gradient():
    block, target = splats(LANES, 4, 24), painter(splats(60, 5)).record(lens())
    own, state = painter(block), aligned(1, projection.STATE_LINES, LANES)
    before, error = own.table.copy(), own.draw(target, raster.DIFFERENTIATE) / 2
    by_red = own.sums[raster.BY_COLOUR]
    rates = projection.Rates(0.0, 0.0, 0.0, 0.0, 0.0, 0.01, 0.0, 0.0, 0.3, 1.0)
    buffers = own.footprints, own.shown, own.sums, own.lines
    projection.descend(own.table, before, state, target.lens, rates, *buffers)
    steps, slopes = (own.table - before)[0, HARMONICS : HARMONICS + 24, 0], []
    for line in range(HARMONICS, HARMONICS + 24):
        own.table[:] = before
        own.table[0, line, 0] += 0.01
        slopes.append((own.draw(target, raster.SCORE) / 2 - error) / 0.01)
    assert steps == pytest.approx(-0.01 * np.array(slopes) / abs(by_red), abs=4e-4)
    assert abs(steps).max() > 0.004


def test_blame_adds_up_to_the_error_where_splats_show():
    block = splats(400, 6)
    block["position"] *= 1.6
    block["log_scale"] += 0.6
    own, target = painter(block), painter(splats(400, 7)).record(lens())
    error = own.draw(target, raster.BLAME)
    assert own.sums[raster.BY_COLOUR :: LANES].sum() == pytest.approx(error, rel=0.01)


def test_what_no_step_changed_keeps_its_bits():
    block = splats(37, 8, 3)
    block["position"] += np.float32(1e5)
    block["log_scale"][::2, 2] = -np.inf
    block["opacity_logit"][:3] = np.inf, np.inf, -np.inf
    block["opacity_excess"] = np.float32(np.arange(37) == 0) / 2
    table = table_of([block], units := Units.of(block, ""))
    table[0, COLOUR, 5] = 0.5
    back = block_of(table, block, units)
    block["sh_dc"][5, 0] = 0
    assert {name: at.tobytes() for name, at in back.items()} == {
        name: at.tobytes() for name, at in block.items()
    }
