// "relabel IN FOLDER" saves a file in each coordinate system, and "load FILE" reads one.
import { readFileSync, writeFileSync } from 'node:fs';
import createSpz from '@adobe/spz';

const [action, file, folder] = process.argv.slice(2);
const spz = await createSpz();
const load = (to) => spz.loadSpzFromBuffer(readFileSync(file), { to: spz.CoordinateSystem[to] });

if (action === 'relabel') {
    const names = Object.keys(spz.CoordinateSystem).filter((name) => /^[A-Z]{3}$/.test(name));
    for (const [index, name] of names.entries()) {
        const cloud = load('UNSPECIFIED');
        const extension = new spz.SpzExtensionCoordinateSystemAdobe();
        extension.coordinateSystem = spz.CoordinateSystem[name];
        cloud.extensions = [extension];
        const options = { version: 3 + (index % 2), from: spz.CoordinateSystem.RDF, sh1Bits: 8, shRestBits: 8 };
        writeFileSync(`${folder}/${name}.spz`, spz.saveSpzToBuffer(cloud, options));
    }
    console.log(JSON.stringify(names));
} else {
    const { positions, rotations, scales, extensions } = load('RUB');
    const place = extensions.find((each) => each.origin);
    const found = place && { origin: place.origin, rotation: place.rotation, scale: place.scale };
    console.log(JSON.stringify({ positions: [...positions], rotations: [...rotations], scales: [...scales], place: found }));
}
