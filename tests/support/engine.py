"""Pictures from the real PlayCanvas engine in headless Chromium, and how alike two of them are."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.ndimage import binary_erosion

ROOT = Path(__file__).resolve().parents[2]
REFERENCE = Path(os.environ.get("SPLATFLOW_REFERENCE", ROOT.parent / "shared"))
RENDERER = REFERENCE / "tools" / "render_splats.mjs"
BACKGROUND = 26
# Directions from the subject to the camera. The engine's pictures have -y up.
DIRECTIONS = ((1.0, -0.5, 1.2), (-1.3, -0.3, 0.5), (0.2, -1.0, -1.1))


def missing():
    """Say what this machine lacks for `draw`, or return None."""
    if not RENDERER.exists():
        return f"{RENDERER.name} is absent: set SPLATFLOW_REFERENCE"
    for program in ("node", "chromium"):
        if shutil.which(program) is None:
            return f"{program} is not on PATH"
    for package in ("playcanvas", "playwright-core"):
        if not (_node_modules() / package).is_dir():
            return f"{package} is not installed: set SPLATFLOW_NODE_MODULES"
    return None


def views(position):
    """Return (eye, target) pairs that frame the bulk of these positions from several sides."""
    low, high = np.percentile(position, [1, 99], axis=0)
    target, distance = (low + high) / 2, 1.2 * np.linalg.norm(high - low)
    return [(target + distance * np.divide(d, np.linalg.norm(d)), target) for d in DIRECTIONS]


def draw(path, eye, target=(0, 0, 0)):
    """Return the engine's 512 x 512 RGB picture of a splat file, as bytes."""
    with tempfile.TemporaryDirectory() as folder:
        png = Path(folder) / "picture.png"
        camera = [",".join(str(float(value)) for value in point) for point in (eye, target)]
        command = ["node", RENDERER, Path(path).resolve(), png, *camera]
        run = subprocess.run(command, cwd=_node_modules().parent, capture_output=True, text=True)
        if run.returncode:
            raise RuntimeError(f"The engine could not draw {path}:\n{run.stderr}")
        with Image.open(png) as image:
            return np.asarray(image.convert("RGB"))


def draw_tiles(tileset, place, eye, target):
    """Return CesiumJS's picture and report of a -y up cloud at `place`, from `draw`'s camera."""
    with tempfile.TemporaryDirectory() as folder:
        png = Path(folder) / "picture.png"
        points = {"eye": eye, "target": target}
        points = {name: (-x, -z, -y) for name, (x, y, z) in points.items()} | {"anchor": place}
        flags = [f"--{name}={','.join(str(float(v)) for v in at)}" for name, at in points.items()]
        command = ["node", RENDERER.with_name("render_tiles.mjs"), tileset, png, *flags, "--fov=45"]
        command += ["--timeout=400", "--modules", _node_modules()]
        run = subprocess.run(command, capture_output=True, text=True)
        if run.returncode:
            raise RuntimeError(f"CesiumJS could not draw {tileset}:\n{run.stdout}{run.stderr}")
        with Image.open(png) as image:
            return np.asarray(image.convert("RGB")), json.loads(run.stdout)


def draw_spark(path, eye, target=(0, 0, 0), *flags):
    """Return Spark's picture from `draw`'s camera, and the splats, requests and bytes it took."""
    with tempfile.TemporaryDirectory() as folder:
        png, script = Path(folder) / "picture.png", RENDERER.with_name("render_spark.mjs")
        camera = [",".join(str(float(value)) for value in point) for point in (eye, target)]
        command = ["node", script, Path(path).resolve(), png, *camera, *map(str, flags)]
        run = subprocess.run(command, cwd=_node_modules().parent, capture_output=True, text=True)
        if run.returncode:
            raise RuntimeError(f"Spark could not draw {path}:\n{run.stderr}")
        with Image.open(png) as image:
            return np.asarray(image.convert("RGB")), json.loads(run.stdout)


def psnr(picture, reference):
    """Return the peak signal-to-noise ratio in dB, which is infinite for equal pictures."""
    error = np.mean((picture.astype(np.float64) - reference) ** 2)
    return float(10 * np.log10(255**2 / error)) if error else float("inf")


def covered(picture):
    """Return the share of pixels that show something: two empty pictures agree perfectly."""
    return float(np.mean(_shows(picture)))


def holes(picture, reference):
    """Return the share of pixels inside the reference's outline at which the picture is empty."""
    return float(np.mean(~_shows(picture)[binary_erosion(_shows(reference))]))


def _shows(picture):
    return np.abs(picture.astype(np.int16) - BACKGROUND).max(axis=-1) > 2


def _node_modules():
    return Path(
        os.environ.get("SPLATFLOW_NODE_MODULES", ROOT / ".peers" / "node_modules")
    ).resolve()
