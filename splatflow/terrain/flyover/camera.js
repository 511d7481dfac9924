// A parallel projection with north up, so that one level of tiles suits the whole view.
// Ground is measured east and south of the first sample, in the unit of the heights.
// Pixels count right and down from the middle of the canvas.
const MOST_PIXELS_A_SAMPLE = 48, PROBES = 24, MOST_RAY_STEPS = 400;

export const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

export class Camera {
  // `surface(column, row)` is the height that is drawn there.
  constructor(facts, canvas, surface) {
    Object.assign(this, { facts, canvas, surface });
    this.across = facts.ground[0];
    this.down = -facts.ground[1];
    this.reset();
  }

  reset() {
    const [left, top, width, height] = this.facts.home;
    this.east = (left + (width - 1) / 2) * this.across;
    this.south = (top + (height - 1) / 2) * this.down;
    this.height = this.tilt = 0;
    this.scale = Math.min(this.fitting(width, height), this.closest);
  }

  fitting(columns, rows) {
    const { clientWidth, clientHeight } = this.canvas;
    return Math.min(clientWidth / Math.abs(columns * this.across), clientHeight / Math.abs(rows * this.down));
  }

  get pixelsASample() {
    return this.scale * Math.max(Math.abs(this.across), Math.abs(this.down));
  }

  get closest() {
    return MOST_PIXELS_A_SAMPLE / Math.max(Math.abs(this.across), Math.abs(this.down));
  }

  pan(right, down) {
    this.east -= right / this.scale;
    this.south -= down / this.scale / Math.cos(this.tilt);
    // The middle of the view stays over the terrain, so that it cannot be lost.
    const [column, row] = this.under(0, 0), [columns, rows] = this.facts.size;
    this.east += (clamp(column, 0, columns - 1) - column) * this.across;
    this.south += (clamp(row, 0, rows - 1) - row) * this.down;
  }

  zoom(factor, x, y) {
    const farthest = Math.min(this.fitting(...this.facts.size), this.closest) / 2;
    const before = this.scale;
    this.scale = clamp(before * factor, farthest, this.closest);
    this.pan(x - x * this.scale / before, y - y * this.scale / before);
  }

  tiltTo(degrees) {
    const [column, row] = this.under(0, 0);
    this.south = row * this.down;
    this.height = this.surface(column, row);
    this.tilt = degrees * Math.PI / 180;
  }

  // The column and row at which a pixel's ray first meets the surface.
  under(x, y) {
    const { low, high } = this.facts, column = (this.east + x / this.scale) / this.across;
    const rowAt = (height) => (this.south
      + (y / this.scale + (height - this.height) * Math.sin(this.tilt)) / Math.cos(this.tilt)) / this.down;
    if (!this.tilt || low === high) return [column, rowAt(low)];
    const isAbove = (height) => height > this.surface(column, rowAt(height));
    let step = (high - low) / clamp((high - low) * this.scale * Math.tan(this.tilt), 1, MOST_RAY_STEPS);
    let height = high;
    for (let turn = 0; turn <= MOST_RAY_STEPS && isAbove(height - step); turn++) height -= step;
    for (let turn = 0; turn < 16; turn++) if (isAbove(height - (step /= 2))) height -= step;
    return [column, rowAt(height)];
  }

  // The first and last columns, and the first and last rows, in view or within `margin` pixels.
  spans(margin = 0) {
    const right = this.canvas.clientWidth / 2 + margin, bottom = this.canvas.clientHeight / 2 + margin;
    const places = Array.from({ length: PROBES + 1 }, (_, n) => right * (2 * n / PROBES - 1))
      .flatMap((x) => [this.under(x, -bottom), this.under(x, bottom)]);
    return this.facts.size.map((side, axis) => [Math.min, Math.max].map(
      (end) => clamp(Math.round(end(...places.map((place) => place[axis]))), 0, side - 1)));
  }
}
