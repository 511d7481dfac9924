// Load a tileset in CesiumJS from each camera, with an empty cache, and print what it chose.
// Arguments: the Chromium to run, the tileset, and JSON of {width, height, fov, views}.
import fs from 'node:fs';
import http from 'node:http';
import path from 'node:path';
import { chromium } from 'playwright-core';

const [executablePath, root, setting] = process.argv.slice(2);
const { width, height, fov, views } = JSON.parse(setting);
const folders = { cesium: path.resolve('node_modules/cesium/Build/Cesium'), data: path.dirname(root) };
const page = `<!doctype html><link rel="icon" href="data:,">
<style>canvas { width: ${width}px; height: ${height}px }</style>
<div id="view"></div><script src="/cesium/Cesium.js"></script>`;
const types = { '.js': 'text/javascript', '.wasm': 'application/wasm' };

let served = [];
const server = http.createServer((request, response) => {
  const [, top, ...rest] = decodeURIComponent(new URL(request.url, 'http://127.0.0.1').pathname).split('/');
  if (!top) return response.setHeader('content-type', 'text/html').end(page);
  const file = path.join(folders[top], ...rest);
  const body = fs.existsSync(file) ? fs.readFileSync(file) : null;
  if (top === 'data') served.push(body?.length ?? 0);
  response.writeHead(body ? 200 : 404, { 'content-type': types[path.extname(file)] ?? 'application/octet-stream' });
  response.end(body);
});
await new Promise((resolve) => server.listen(0, '127.0.0.1', resolve));

async function settle({ url, fov, eye, target, up }) {
  // Only the choice of tiles counts, and with no GPU drawing them would take most of the time.
  for (const call of ['drawArrays', 'drawElements', 'drawArraysInstanced', 'drawElementsInstanced']) {
    WebGL2RenderingContext.prototype[call] = () => {};
  }
  const widget = window.widget ??= new Cesium.CesiumWidget('view', {
    globe: false, baseLayer: false, skyBox: false, skyAtmosphere: false, msaaSamples: 1,
    useDefaultRenderLoop: false, creditContainer: document.createElement('div'),
  });
  widget.resize();
  const { camera, scene } = widget;
  scene.screenSpaceCameraController.enableCollisionDetection = false;
  const [from, to, above] = [eye, target, up].map((point) => new Cesium.Cartesian3(...point));
  camera.position = from;
  camera.direction = Cesium.Cartesian3.normalize(Cesium.Cartesian3.subtract(to, from, to), to);
  camera.up = above;
  camera.right = Cesium.Cartesian3.cross(camera.direction, above, new Cesium.Cartesian3());
  // The usual 10 cm would cut into a sample that is 1 m across.
  camera.frustum.near = Math.min(0.1, Cesium.Cartesian3.distance(from, new Cesium.Cartesian3(...target)) / 100);
  // CesiumJS takes the angle across the screen's longer side.
  camera.frustum.fov = 2 * Math.atan(Math.tan(fov / 2) * Math.max(camera.frustum.aspectRatio, 1));
  const tileset = scene.primitives.add(await Cesium.Cesium3DTileset.fromUrl(url, {
    dynamicScreenSpaceError: false, foveatedScreenSpaceError: false,
  }));
  let drawn = [], failure;
  tileset.tileFailed.addEventListener(({ url, message }) => { failure = `${url}: ${message}`; });
  tileset.tileVisible.addEventListener((tile) => drawn.push(tile.content.url));
  for (let still = 0; still < 4; still = tileset.tilesLoaded ? still + 1 : 0) {
    if (failure) throw new Error(failure);
    drawn = [];
    widget.render();
    scene.context.readPixels({ width: 1, height: 1 }); // Waits for the frame.
    await new Promise((resolve) => setTimeout(resolve, 20));
  }
  scene.primitives.remove(tileset);
  return drawn.map((address) => decodeURIComponent(new URL(address, location).pathname.slice('/data/'.length)));
}

const browser = await chromium.launch({
  executablePath,
  args: ['--use-angle=swiftshader', '--enable-unsafe-swiftshader', '--disable-background-networking',
    '--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1'],
});
try {
  const results = [];
  const tab = await browser.newPage({ viewport: { width, height } });
  await tab.goto(`http://127.0.0.1:${server.address().port}`, { timeout: 120000 });
  for (const view of views) {
    served = [];
    const drawn = await tab.evaluate(settle, { url: `/data/${path.basename(root)}`, fov, ...view });
    results.push({ drawn, requests: served.length, bytes: served.reduce((a, b) => a + b, 0) });
  }
  console.log(JSON.stringify(results));
} finally {
  await browser.close();
  server.close();
}
