// Drive the SuperSplat viewer's own loader and walker, without drawing anything.
// Arguments: a NAME.voxel.json, and a JSON file that lists walks. Each has an `eye`, the points
// [x, z] to head for in turn, the `seconds` allowed for each, and whether it keeps `jumping`.
import { readFileSync } from "node:fs";

const [voxels, list] = process.argv.slice(2);
const print = console.log;
console.log = () => {};
const source = readFileSync("node_modules/@playcanvas/supersplat-viewer/public/index.js", "utf8");
const opened = `${source};export { Camera, Vec3, WalkController, loadVoxelCollision };`;
const { Camera, Vec3, WalkController, loadVoxelCollision } = await import(
  `data:text/javascript;base64,${Buffer.from(opened).toString("base64")}`
).catch((error) => Promise.reject(error.message.slice(0, 300)));
globalThis.fetch = async (path) => new Response(readFileSync(path));
const collision = await loadVoxelCollision(voxels);

const RATE = 60, PUSH = 4 / RATE, ARRIVED = 0.15;

function walk({ eye, towards, seconds, jumping }) {
  const [walker, camera] = [new WalkController(), new Camera()];
  camera.look(new Vec3(eye), new Vec3(eye).add(Vec3.FORWARD));
  walker.collision = collision;
  walker.onEnter(camera);
  const path = [];
  let floorless = 0;
  const advance = (move) => {
    walker.update(1 / RATE, { read: () => ({ move, rotate: [0, 0, 0] }) }, camera);
    floorless += !walker.collision;
    path.push(camera.position.toArray());
  };
  for (let frame = 0; frame < RATE / 2; frame++) advance([0, 0, 0]);
  path.splice(0, path.length - 1);
  for (const [x, z] of towards) {
    for (let frame = 0; frame < seconds * RATE; frame++) {
      const [right, ahead] = [x - camera.position.x, camera.position.z - z];
      const far = Math.hypot(right, ahead);
      if (far < ARRIVED) break;
      advance([(PUSH * right) / far, jumping ? frame % 2 : 0, (PUSH * ahead) / far]);
    }
  }
  return { floorless, path: path.filter((_, frame) => frame % 6 === 0 || frame === path.length - 1) };
}

print(JSON.stringify(JSON.parse(readFileSync(list, "utf8")).map(walk)));
