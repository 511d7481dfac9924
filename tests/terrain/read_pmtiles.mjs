// Arguments: FILE TILES. Prints what the pmtiles package reads: the header, the metadata, and in
// base 64 each [zoom, x, y] of the JSON list TILES.
import { readFileSync } from "node:fs";
import { PMTiles } from "pmtiles";

const [file, wanted] = process.argv.slice(2);
const data = new Uint8Array(readFileSync(file));
const archive = new PMTiles({
  getKey: () => file,
  getBytes: async (start, size) => ({ data: data.slice(start, start + size).buffer }),
});
const tiles = [];
for (const tile of JSON.parse(wanted)) {
  const found = await archive.getZxy(...tile);
  tiles.push(found ? Buffer.from(found.data).toString("base64") : null);
}
console.log(JSON.stringify({ header: await archive.getHeader(), about: await archive.getMetadata(), tiles }));
