// Arguments: FOLDER CLIENT. Opens the folder's terrain in Chromium with "cesium" or "maplibre", and
// prints the client's heights at the [longitude, latitude] pairs in the folder's places.json.
import { execFileSync } from "node:child_process";
import { existsSync, readFileSync } from "node:fs";
import { createServer } from "node:http";
import { join, normalize } from "node:path";
import { chromium } from "playwright-core";

const [folder, client] = process.argv.slice(2);
const roots = { modules: "node_modules", data: folder };
const script = client === "cesium" ? "cesium/Build/Cesium/Cesium.js" : "pmtiles/dist/pmtiles.js";
const html = `<link rel="icon" href="data:,"><style>#view, canvas { width: 300px; height: 300px }</style>
  <div id="view"></div><script src="/modules/${script}"></script>`;
const missing = [];
const server = createServer((request, response) => {
  const [, root, ...rest] = normalize(request.url.split("?")[0]).split("/");
  if (!root) return response.setHeader("content-type", "text/html").end(html);
  const file = join(roots[root] ?? folder, ...rest);
  if (!existsSync(file)) return missing.push(request.url), response.writeHead(404).end();
  if (/\.m?js$/.test(file)) response.setHeader("content-type", "text/javascript");
  const data = readFileSync(file), range = request.headers.range?.match(/(\d+)-(\d+)/);
  if (!range) return response.end(data);
  const part = data.subarray(+range[1], +range[2] + 1);
  response.writeHead(206, { "content-length": part.length }).end(part);
});
await new Promise((ready) => server.listen(0, "127.0.0.1", ready));

// With no GPU a frame takes seconds, and no check needs its pixels.
function drawNothing() {
  for (const name of ["drawArrays", "drawElements"]) WebGL2RenderingContext.prototype[name] = () => {};
}

async function cesium(places) {
  const { Cartographic } = Cesium;
  const terrainProvider = await Cesium.CesiumTerrainProvider.fromUrl("/data/", { requestVertexNormals: true });
  const errors = [];
  terrainProvider.errorEvent.addEventListener((error) => errors.push(error.message));
  const sampled = places.map((place) => Cartographic.fromDegrees(...place));
  await Cesium.sampleTerrainMostDetailed(terrainProvider, sampled, true);

  const widget = new Cesium.CesiumWidget("view", {
    terrainProvider, baseLayer: false, skyBox: false, skyAtmosphere: false, msaaSamples: 1,
    useDefaultRenderLoop: false,
  });
  const { globe } = widget.scene;
  widget.scene.rethrowRenderErrors = true;
  widget.resize();
  const splats = await Cesium.Cesium3DTileset.fromUrl("/data/splats/tileset.json");
  const middle = Cartographic.fromCartesian(splats.boundingSphere.center);
  widget.camera.viewBoundingSphere(splats.boundingSphere, new Cesium.HeadingPitchRange(0, -1.2, 100));
  for (let settled = 0; settled < 3 && !errors.length; settled = globe.tilesLoaded ? settled + 1 : 0) {
    await new Promise((later) => setTimeout(later, 10));
    widget.render();
  }
  return {
    errors,
    heights: sampled.map((place) => place.height),
    normals: terrainProvider.hasVertexNormals,
    splatsAboveGround: middle.height - globe.getHeight(middle),
  };
}

async function maplibre(places) {
  const library = await import("/modules/maplibre-gl/dist/maplibre-gl.mjs");
  library.addProtocol("pmtiles", new pmtiles.Protocol().tile);
  const url = `pmtiles://${location.origin}/data/land.pmtiles`;
  const sources = { land: { type: "raster-dem", url, encoding: "terrarium" } };
  const map = new library.Map({ container: "view", style: { version: 8, sources, layers: [] } });
  const errors = [], heights = [];
  map.on("error", (event) => errors.push(event.error.message));
  await map.once("load");
  map.setTerrain({ source: "land" });
  // The places are close together, so the first view loads the tiles of them all.
  map.jumpTo({ center: places[0], zoom: map.getSource("land").maxzoom + 1 });
  await map.once("idle");
  for (const place of places) heights.push(map.queryTerrainElevation(place));
  return { errors, heights };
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
  await page.addInitScript(drawNothing);
  await page.goto(`http://127.0.0.1:${server.address().port}`, { timeout: 120000 });
  const places = JSON.parse(readFileSync(join(folder, "places.json")));
  const found = await page.evaluate({ cesium, maplibre }[client], places);
  console.log(JSON.stringify({ ...found, missing }));
} finally {
  await browser.close();
  server.close();
}
