"""`--walk` in the real viewer, whose camera the tests read."""

from contextlib import nullcontext

import numpy as np
import pytest

import splatflow as sf
from tests.splats.scene.places import HEIGHT, box, coloured

pytestmark = pytest.mark.slow

# It is under the 5 m that the viewer asks of a place to walk in.
SIDES = 4.5, 4, HEIGHT
WALK = """seconds => {
  const keys = (type) => dispatchEvent(new KeyboardEvent(type, { code: 'ArrowUp', key: '' }));
  if (seconds) keys('keydown');
  for (let frame = 0; frame < 30 * seconds; frame++) app.update(1 / 30);
  keys('keyup');
  for (let frame = 0; frame < 90; frame++) app.update(1 / 30);
  return app.root.findComponent('camera').entity.getPosition().toArray();
}"""


@pytest.mark.parametrize("name", ["room.html", "lod-meta.json"])
def test_a_walk_starts_at_eye_height_and_ends_at_a_wall(name, browser, cdn, viewing, tmp_path):
    room = coloured([box((0, 0, 0), SIDES, 0.13)], 0.07).assign_attrs(up="z")
    start, path = {"eye": (1, 2, 0.8), "target": (3, 2, 1.5)}, tmp_path / name
    if path.suffix == ".html":
        sf.write_cloud(room, path, walk=True, **start)
        address = nullcontext(path.as_uri())
    else:
        sf.write_cloud(room, path)
        address = viewing(path, "--walk", "--eye=1,2,0.8", "--target=3,2,1.5")

    def after(seconds):
        x, y, z = page.call("tab.evaluate", f"({WALK})({seconds})")
        return x, -z, y

    with address as url, browser.showing(url, 120, 90) as page:
        page.wait_for("document.getElementById('hint').textContent.includes('to walk')")
        np.testing.assert_allclose(after(0), (1, 2, 1.5), atol=0.15)
        # Five seconds would take it 13 m.
        np.testing.assert_allclose(after(5), (SIDES[0] - 0.3, 2, 1.5), atol=0.2)
        page.call("tab.evaluate", "reset.click()")
        np.testing.assert_allclose(after(0), (1, 2, 1.5), atol=0.15)
