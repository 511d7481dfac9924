// The tiles that the page holds, and asking for those that it lacks.
import { clamp } from './camera.js';

const AT_ONCE = 4, MOST_IN_VIEW = 160, MOST_HELD = 240;

export class Tiles {
  constructor(facts, { prepare, release, changed, failed }) {
    Object.assign(this, { facts, prepare, release, changed, failed });
    this.held = new Map(); // from the least recently wanted on
    this.asked = new Set();
  }

  covering(spans, level) {
    const [[left, right], [top, bottom]] = spans.map(
      (span) => span.map((at) => Math.floor(at / this.facts.side / 2 ** level)));
    if ((right - left + 1) * (bottom - top + 1) > MOST_IN_VIEW) return null;
    const places = [];
    for (let row = top; row <= bottom; row++) {
      for (let column = left; column <= right; column++) {
        const away = Math.hypot(column - (left + right) / 2, row - (top + bottom) / 2);
        places.push({ name: `${level}/${column}/${row}`, level, column, row, away });
      }
    }
    return places.sort((one, other) => one.away - other.away);
  }

  // Ask for what a view lacks. Return the levels to draw, from the coarsest on: one, once it is whole.
  show(spans, pixelsASample) {
    const { top } = this.facts;
    let level = clamp(Math.ceil(-Math.log2(pixelsASample)), 0, top);
    while (!this.covering(spans, level)) level++;
    this.level = level;
    const wanted = [top, Math.min(level + 2, top), level].flatMap((at) => this.covering(spans, at));
    for (const place of wanted) {
      const tile = this.held.get(place.name);
      if (this.held.delete(place.name)) this.held.set(place.name, tile);
      else if (this.asked.size < AT_ONCE && !this.asked.has(place.name)) this.load(place);
    }
    for (const [name, tile] of this.held) {
      if (this.held.size <= MOST_HELD) break;
      this.release(tile);
      this.held.delete(name);
    }
    this.isWhole = wanted.every(({ name }) => this.held.has(name));
    const layers = [];
    for (let at = level; at <= top; at++) {
      const tiles = this.covering(spans, at).map(({ name }) => this.held.get(name));
      layers.unshift(tiles.filter(Boolean));
      if (tiles.every(Boolean)) break;
    }
    return layers.filter((layer) => layer.length);
  }

  async load(place) {
    this.asked.add(place.name);
    try {
      const answer = await fetch(`/scene/${place.name}`);
      if (!answer.ok) throw new Error(await answer.text());
      const tile = { ...place, heights: new Float32Array(await answer.arrayBuffer()) };
      this.held.set(place.name, Object.assign(tile, this.prepare(tile)));
      this.asked.delete(place.name);
      this.changed();
    } catch (problem) {
      this.failed(problem);
    }
  }

  // The height at a place by the finest tile that is drawn there, and that tile's level.
  sample(column, row) {
    const { side, size, top } = this.facts, stride = side + 3;
    for (let level = this.level ?? top; level <= top; level++) {
      const [x, y] = [column, row].map((at, axis) => clamp(at, 0, size[axis] - 1) / 2 ** level);
      const tile = this.held.get(`${level}/${Math.floor(x / side)}/${Math.floor(y / side)}`);
      if (!tile) continue;
      const first = (Math.floor(y % side) + 1) * stride + Math.floor(x % side) + 1, { heights } = tile;
      const along = (at) => (x % 1 ? heights[at] + (x % 1) * (heights[at + 1] - heights[at]) : heights[at]);
      const north = along(first);
      return { level, height: y % 1 ? north + (y % 1) * (along(first + stride) - north) : north };
    }
    return { level: top, height: undefined };
  }
}
