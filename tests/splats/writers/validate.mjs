// Print the codes of all that Khronos's validator finds wrong in the files, by pointer.
import fs from "node:fs";
import validator from "gltf-validator";

const found = [];
for (const file of process.argv.slice(2)) {
  const report = await validator.validateBytes(new Uint8Array(fs.readFileSync(file)));
  found.push(...report.issues.messages.filter((message) => message.severity < 2));
}
console.log(JSON.stringify(found.map(({ code, pointer }) => [code, pointer])));
