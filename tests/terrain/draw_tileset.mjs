// Arguments: FOLDER VIEWS. Draws the folder's tileset with CesiumJS in Chromium, on magenta, and
// saves view0.png and so on there. VIEWS is JSON: each is [east, north, up, heading, pitch], in the
// tileset's metres and in degrees.
import { execFileSync } from "node:child_process";
import { createReadStream, existsSync, writeFileSync } from "node:fs";
import { createServer } from "node:http";
import { join, normalize } from "node:path";
import { chromium } from "playwright-core";

const [folder, views] = process.argv.slice(2);
const roots = { cesium: "node_modules/cesium/Build/Cesium", data: folder };
const html = `<link rel="icon" href="data:,"><style>canvas { width: 400px; height: 250px }</style>
  <div id="view"></div><script src="/cesium/Cesium.js"></script>`;
const server = createServer((request, response) => {
  const [, root, ...rest] = normalize(request.url.split("?")[0]).split("/");
  if (!root) return response.setHeader("content-type", "text/html").end(html);
  const file = join(roots[root] ?? folder, ...rest);
  if (!existsSync(file)) return response.writeHead(404).end();
  if (file.endsWith(".js")) response.setHeader("content-type", "text/javascript");
  createReadStream(file).pipe(response);
});
await new Promise((ready) => server.listen(0, "127.0.0.1", ready));

async function draw(views) {
  const { Cartesian3, Matrix4, Math: Angles } = Cesium;
  // With no GPU a frame takes seconds, so those in which tiles still load are not drawn.
  let isSettled = false;
  for (const name of ["drawArrays", "drawElements"]) {
    const call = WebGL2RenderingContext.prototype[name];
    WebGL2RenderingContext.prototype[name] = function (...given) {
      if (isSettled) call.apply(this, given);
    };
  }
  const widget = new Cesium.CesiumWidget("view", {
    globe: false, baseLayer: false, skyBox: false, skyAtmosphere: false, msaaSamples: 1,
    useDefaultRenderLoop: false, contextOptions: { webgl: { preserveDrawingBuffer: true } },
  });
  widget.scene.backgroundColor = Cesium.Color.MAGENTA;
  widget.scene.rethrowRenderErrors = true;
  widget.resize();
  const tileset = widget.scene.primitives.add(await Cesium.Cesium3DTileset.fromUrl("/data/tileset.json"));
  const errors = [], drawn = [], levels = new Set();
  tileset.tileFailed.addEventListener((failure) => errors.push(failure.message));
  tileset.tileVisible.addEventListener((tile) => levels.add(tile.content.url.match(/tiles\/(\d+)/)[1]));
  for (const [east, north, up, heading, pitch] of views) {
    const eye = new Cartesian3(east, north, up);
    widget.camera.setView({
      destination: Matrix4.multiplyByPoint(tileset.root.transform, eye, eye),
      orientation: { heading: Angles.toRadians(heading), pitch: Angles.toRadians(pitch) },
    });
    for (let settled = 0; settled < 3 && !errors.length; settled = tileset.tilesLoaded ? settled + 1 : 0) {
      await new Promise((later) => setTimeout(later, 100));
      isSettled = settled === 2;
      levels.clear();
      widget.render();
      widget.canvas.getContext("webgl2").readPixels(0, 0, 1, 1, 6408, 5121, new Uint8Array(4));
    }
    drawn.push({ levels: levels.size, picture: widget.canvas.toDataURL() });
  }
  return { errors, drawn };
}

const browser = await chromium.launch({
  executablePath: execFileSync("which", ["chromium"]).toString().trim(),
  args: [
    "--use-angle=swiftshader", "--enable-unsafe-swiftshader", "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
  ],
});
try {
  const page = await browser.newPage();
  await page.goto(`http://127.0.0.1:${server.address().port}`, { timeout: 120000 });
  const { errors, drawn } = await page.evaluate(draw, JSON.parse(views));
  drawn.forEach(({ picture }, number) => {
    writeFileSync(join(folder, `view${number}.png`), Buffer.from(picture.split(",")[1], "base64"));
  });
  console.log(JSON.stringify({ errors, levels: drawn.map((view) => view.levels) }));
} finally {
  await browser.close();
  server.close();
}
