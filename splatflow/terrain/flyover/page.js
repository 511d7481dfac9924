// Joins the pointer, the camera, the tiles and the drawing, and says what is in view.
import { Camera } from './camera.js';
import { Drawing } from './drawing.js';
import { Tiles } from './tiles.js';

const MARGIN_PIXELS = 24;
const element = (id) => document.getElementById(id), canvas = document.querySelector('canvas');
const say = (id, text) => {
  if (element(id).textContent !== text) element(id).textContent = text; // or a selection is lost
};
const failed = (problem) => say('problem',
  `The terrain cannot be shown. If splatflow is still running, reload the page. (${problem?.message ?? problem})`);
addEventListener('error', (event) => failed(event.message));
canvas.addEventListener('webglcontextlost', () => failed('The browser has stopped its drawing.'));

const facts = await (await fetch('/scene/terrain.json')).json();
document.title = facts.title;
const drawing = new Drawing(facts, canvas);
const tiles = new Tiles(facts, {
  prepare: (tile) => drawing.prepare(tile), release: (tile) => drawing.release(tile), changed, failed,
});
const camera = new Camera(facts, canvas, (...place) => drawing.surface(tiles.sample(...place).height));
const pressed = new Map();
let cursor = [0, 0], isDue = false;

function changed() {
  delete document.body.dataset.shown;
  if (isDue) return;
  isDue = true;
  requestAnimationFrame(() => {
    isDue = false;
    drawing.draw(tiles.show(camera.spans(MARGIN_PIXELS), camera.pixelsASample), camera);
    const [[left, right], [top, bottom]] = camera.spans();
    say('window', `--window ${left},${top},${right - left + 1},${bottom - top + 1}`);
    describe();
    if (tiles.isWhole) document.body.dataset.shown = tiles.level;
  });
}

function describe() {
  const place = camera.under(...cursor).map(Math.round), [column, row] = place;
  if (place.some((at, axis) => at < 0 || at >= facts.size[axis])) return say('place', 'Outside the terrain');
  const { level, height } = tiles.sample(column, row);
  const along = ([start, step], at) => Number((start + step * at).toPrecision(11));
  let found = level ? `height about ${Number(height?.toPrecision(4))}` : `height ${Number(height?.toPrecision(7))}`;
  if (!Number.isFinite(height)) found = height === undefined ? 'loading' : 'no data';
  return say('place', `Column ${column}, row ${row} · east ${along(facts.x, column)}, north ${along(facts.y, row)} · ${found}`);
}

function pixel({ clientX, clientY }) {
  const { left, top, width, height } = canvas.getBoundingClientRect();
  return [clientX - left - width / 2, clientY - top - height / 2];
}

// The middle of the fingers, and how far they are from it.
function grip() {
  const points = [...pressed.values()];
  const [x, y] = [0, 1].map((axis) => points.reduce((sum, point) => sum + point[axis], 0) / points.length);
  return { x, y, spread: Math.hypot(points[0][0] - x, points[0][1] - y) };
}

function zoomAt(event, factor) {
  event.preventDefault();
  camera.zoom(factor, ...(cursor = pixel(event)));
  changed();
}

canvas.addEventListener('pointerdown', (event) => {
  if (event.button) return;
  canvas.setPointerCapture(event.pointerId);
  pressed.set(event.pointerId, cursor = pixel(event));
  describe();
});
canvas.addEventListener('pointermove', (event) => {
  cursor = pixel(event);
  if (!pressed.has(event.pointerId)) return describe();
  const before = grip();
  pressed.set(event.pointerId, cursor);
  const { x, y, spread } = grip();
  camera.pan(x - before.x, y - before.y);
  if (spread && before.spread) camera.zoom(spread / before.spread, x, y);
  return changed();
});
for (const name of ['pointerup', 'pointercancel']) {
  canvas.addEventListener(name, (event) => pressed.delete(event.pointerId));
}
canvas.addEventListener('wheel', (event) => {
  // A wheel may count in lines, and a touchpad's pinch comes as small turns with Ctrl.
  const pixels = event.deltaY * (event.deltaMode ? 32 : 1);
  zoomAt(event, 2 ** (-pixels / (event.ctrlKey ? 60 : 240)));
}, { passive: false });
canvas.addEventListener('dblclick', (event) => zoomAt(event, event.shiftKey ? 1 / 2 : 2));
element('tilt').addEventListener('input', (event) => {
  camera.tiltTo(event.target.valueAsNumber);
  changed();
});
element('reset').addEventListener('click', () => {
  element('tilt').value = 0;
  camera.reset();
  changed();
});
new ResizeObserver(changed).observe(canvas);
