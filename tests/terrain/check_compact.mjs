// Argument: FOLDER. Gives each tile to Khronos's validator, and decodes it with Google's Draco.
import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import tools from "3d-tiles-tools";
import validator from "gltf-validator";

const folder = process.argv[2], found = { problems: [], triangles: 0 };
const io = await tools.GltfTransform.getIO();
for (const name of readdirSync(folder, { recursive: true }).filter((each) => each.endsWith(".glb"))) {
  const data = new Uint8Array(readFileSync(join(folder, name)));
  const { messages } = (await validator.validateBytes(data)).issues;
  found.problems.push(...messages.filter((message) => message.severity < 2));
  const [primitive] = (await io.readBinary(data)).getRoot().listMeshes()[0].listPrimitives();
  found.triangles += primitive.getIndices().getCount() / 3;
}
console.log(JSON.stringify(found));
