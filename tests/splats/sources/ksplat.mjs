// "IN.ply FOLDER" writes LEVEL.ksplat for each level, with the viewer's own writer.
import { readFileSync, writeFileSync } from 'node:fs';

globalThis.window = globalThis;
const viewer = await import('@mkkellogg/gaussian-splats-3d/build/gaussian-splats-3d.module.js');
const [file, folder] = process.argv.slice(2);
const data = new Uint8Array(readFileSync(file)).buffer;
for (const level of [0, 1, 2]) {
    const splats = viewer.PlyParser.parseToUncompressedSplatArray(data, 2);
    const generator = viewer.SplatBufferGenerator.getStandardGenerator(0, level, 700, undefined, 4, 64);
    const { bufferData } = generator.generateFromUncompressedSplatArray(splats);
    writeFileSync(`${folder}/${level}.ksplat`, Buffer.from(bufferData));
}
console.log('null');
