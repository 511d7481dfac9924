// Draws tiles with WebGL2: tinted by height, and lit from the north-west.
import { clamp } from './camera.js';

// Neighbours have one level, and the same whole numbers and heights along their edge, so they meet.
const VERTEX = `#version 300 es
uniform highp sampler2D surface;
uniform vec2 corner, last, middle, ground, zoom, tilt;
uniform float side, quads, height, depth;
out vec2 place;
void main() {
  int quad = gl_VertexID / 6, vertex = gl_VertexID % 6, count = int(quads);
  ivec2 node = ivec2(quad % count + ((50 >> vertex) & 1), quad / count + ((44 >> vertex) & 1));
  vec2 inTile = vec2(node) * (side / quads);
  float up = texelFetch(surface, ivec2(inTile), 0).r - height;
  vec2 at = min(corner + inTile, last), away = (at - middle) * ground;
  place = (at - corner + 0.5) / (side + 1.0);
  vec2 seen = vec2(away.x, up * tilt.y - away.y * tilt.x) * zoom;
  gl_Position = vec4(seen, clamp(-away.y / depth, -0.999, 0.999), 1);
}`;
const FRAGMENT = `#version 300 es
precision highp float;
uniform sampler2D look, tints;
uniform vec3 voidColour;
uniform vec2 spans;
uniform float gain;
in vec2 place;
out vec4 colour;
void main() {
  vec4 here = texture(look, place);
  bool isLand = here.x > 0.0 || spans.x == 0.0;
  float share = isLand ? here.x / max(spans.y, 1e-6) : -here.x / spans.x;
  vec3 tint = texture(tints, vec2(share, isLand ? 0.75 : 0.25)).rgb;
  vec2 slope = here.yz * gain;
  float light = max((1.0 + 0.7071 * (slope.x + slope.y)) / sqrt(1.0 + dot(slope, slope)), 0.0) - 1.0;
  tint *= 1.0 + (isLand ? 1.0 : 0.13) * light * (light > 0.0 ? 0.6 : 0.8);
  colour = vec4(here.w < 0.5 ? voidColour : tint, 1);
}`;

export class Drawing {
  constructor(facts, canvas) {
    const gl = canvas.getContext('webgl2', { antialias: false });
    if (!gl) throw new Error('This browser has no WebGL2.');
    const program = gl.createProgram();
    for (const [kind, text] of [[gl.VERTEX_SHADER, VERTEX], [gl.FRAGMENT_SHADER, FRAGMENT]]) {
      const shader = gl.createShader(kind);
      gl.shaderSource(shader, text);
      gl.compileShader(shader);
      gl.attachShader(program, shader);
    }
    gl.linkProgram(program);
    if (!gl.getProgramParameter(program, gl.LINK_STATUS)) throw new Error(gl.getProgramInfoLog(program));
    gl.useProgram(program);
    gl.enable(gl.DEPTH_TEST);
    gl.clearColor(0.08, 0.09, 0.11, 1);
    Object.assign(this, { facts, canvas, gl, program, uniforms: {} });

    const { low, high, tints } = facts;
    this.coast = clamp(0, low, high);
    this.range = high - low || 1;
    ['surface', 'look', 'tints'].forEach((name, unit) => gl.uniform1i(gl.getUniformLocation(program, name), unit));
    this.texture(2, gl.RGB8, gl.RGB, tints.length / 6, 2, new Uint8Array(tints));
    this.set({
      side: [facts.side],
      voidColour: facts.void.map((part) => part / 255),
      spans: [(this.coast - low) / this.range, (high - this.coast) / this.range],
    });
  }

  // The sea is drawn flat, unless there is no land.
  surface(height) {
    const floor = this.facts.high > 0 ? this.coast : this.facts.low;
    return height > floor ? height : floor;
  }

  set(values) {
    for (const [name, value] of Object.entries(values)) {
      this.uniforms[name] ??= this.gl.getUniformLocation(this.program, name);
      this.gl[`uniform${value.length}fv`](this.uniforms[name], value);
    }
  }

  texture(unit, stored, format, width, height, values) {
    const { gl } = this, texture = gl.createTexture(), filter = unit ? gl.LINEAR : gl.NEAREST;
    gl.activeTexture(gl.TEXTURE0 + unit);
    gl.bindTexture(gl.TEXTURE_2D, texture);
    const type = values instanceof Float32Array ? gl.FLOAT : gl.UNSIGNED_BYTE;
    gl.texImage2D(gl.TEXTURE_2D, 0, stored, width, height, 0, format, type, values);
    for (const name of [gl.TEXTURE_MIN_FILTER, gl.TEXTURE_MAG_FILTER]) gl.texParameteri(gl.TEXTURE_2D, name, filter);
    for (const name of [gl.TEXTURE_WRAP_S, gl.TEXTURE_WRAP_T]) gl.texParameteri(gl.TEXTURE_2D, name, gl.CLAMP_TO_EDGE);
    return texture;
  }

  prepare({ level, heights }) {
    const { gl, facts } = this, nodes = facts.side + 1, stride = nodes + 2;
    const surface = new Float32Array(nodes ** 2), look = new Float32Array(4 * nodes ** 2);
    const [across, up] = facts.ground.map((step) => 2 * step * 2 ** level);
    let slopes = 0, land = 0;
    for (let node = 0; node < nodes ** 2; node++) {
      const at = (Math.floor(node / nodes) + 1) * stride + node % nodes + 1, height = heights[at];
      const east = (heights[at + 1] - heights[at - 1]) / across || 0;
      const south = (heights[at - stride] - heights[at + stride]) / up || 0;
      surface[node] = this.surface(height);
      look[4 * node] = (height - this.coast) / this.range || 0;
      look[4 * node + 1] = east;
      look[4 * node + 2] = south;
      look[4 * node + 3] = height === height;
      if ((east || south) && (height > 0 || facts.high <= 0)) {
        slopes += Math.sqrt(east * east + south * south);
        land++;
      }
    }
    const textures = [
      this.texture(0, gl.R32F, gl.RED, nodes, nodes, surface),
      this.texture(1, gl.RGBA16F, gl.RGBA, nodes, nodes, look),
    ];
    return { textures, slopes, land };
  }

  release({ textures }) {
    textures.forEach((texture) => this.gl.deleteTexture(texture));
  }

  draw(layers, camera) {
    const { gl, canvas, facts } = this, { clientWidth, clientHeight } = canvas, { scale, tilt } = camera;
    const [width, height] = [clientWidth, clientHeight].map((side) => Math.round(side * devicePixelRatio));
    if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
    gl.viewport(0, 0, width, height);
    gl.clear(gl.COLOR_BUFFER_BIT);
    this.set({
      zoom: [2 * scale / clientWidth, 2 * scale / clientHeight],
      tilt: [Math.cos(tilt), Math.sin(tilt)],
      height: [camera.height],
      depth: [(clientHeight / scale + this.range * Math.sin(tilt)) / Math.cos(tilt)],
    });
    for (const tiles of layers) {
      const step = 2 ** tiles[0].level, total = (name) => tiles.reduce((sum, tile) => sum + tile[name], 0);
      const quads = tilt ? facts.side / (camera.pixelsASample * step < 2 ? 2 : 1) : 1;
      // Places count from a sample near the camera, since float32 cannot span a world.
      const middle = [camera.east / camera.across / step, camera.south / camera.down / step];
      const zero = middle.map(Math.round), slope = total('slopes') / total('land') || 1;
      gl.clear(gl.DEPTH_BUFFER_BIT);
      this.set({
        quads: [quads],
        middle: middle.map((at, axis) => at - zero[axis]),
        last: facts.size.map((side, axis) => (side - 0.5) / step - zero[axis]),
        ground: [camera.across * step, camera.down * step],
        gain: [clamp(slope, 0.2, 1) / slope], // so that gentle and steep land both shade well
      });
      for (const { column, row, textures } of tiles) {
        textures.forEach((texture, unit) => {
          gl.activeTexture(gl.TEXTURE0 + unit);
          gl.bindTexture(gl.TEXTURE_2D, texture);
        });
        this.set({ corner: [column * facts.side - zero[0], row * facts.side - zero[1]] });
        gl.drawArrays(gl.TRIANGLES, 0, 6 * quads ** 2);
      }
    }
  }
}
