// Open a page in headless Chromium, and save a picture before and after a drag. A request for
// anything but the page's own server is refused, and listed in the JSON that this prints, except
// that the installed packages stand in for the CDN. It alters the file whose name ends as `altered`.
import { readFileSync } from 'node:fs';
import { chromium } from 'playwright-core';

const [program, url, folder, altered] = process.argv.slice(2);
const browser = await chromium.launch({
  executablePath: program,
  args: ['--use-angle=swiftshader', '--enable-unsafe-swiftshader', '--disable-background-networking',
    '--disable-component-update', '--disable-sync', '--disable-quic'],
});
try {
  const tab = await browser.newPage({ viewport: { width: 480, height: 360 } });
  tab.setDefaultTimeout(120000); // Drawing with no GPU is slow on a busy machine.
  const outside = [], errors = [], fromCdn = [];
  const isOwn = (asked) => (url.startsWith('http') ? asked.href.startsWith(url) : asked.href === url);
  await tab.context().route((asked) => !isOwn(asked), (route) => {
    const asked = route.request().url();
    const [, name, path] = asked.match(/^https:\/\/cdn\.jsdelivr\.net\/npm\/(.+)@[\d.]+\/(.+)/) ?? [];
    if (!name) {
      outside.push(asked);
      return route.abort();
    }
    fromCdn.push(asked);
    const added = altered && path.endsWith(altered) ? '\n;document.title = "ran";' : '';
    return route.fulfill({
      body: Buffer.concat([readFileSync(`node_modules/${name}/${path}`), Buffer.from(added)]),
      contentType: { js: 'text/javascript', css: 'text/css' }[path.split('.').pop()] ?? 'application/octet-stream',
      headers: { 'Access-Control-Allow-Origin': '*' },
    });
  });
  // CesiumJS draws without a pause, and with no GPU a screenshot would wait behind its frames.
  await tab.addInitScript(() => {
    const next = requestAnimationFrame;
    window.requestAnimationFrame = (draw) => {
      const gl = window.Cesium && document.querySelector('canvas')?.getContext('webgl2');
      if (!gl) return next(draw);
      gl.readPixels(0, 0, 1, 1, gl.RGBA, gl.UNSIGNED_BYTE, new Uint8Array(4)); // Waits for the frame.
      return setTimeout(next, 250, draw);
    };
  });
  tab.on('pageerror', (error) => errors.push(error.message));
  tab.on('response', (answer) => answer.ok() || errors.push(`${answer.status()} ${answer.url()}`));
  await tab.goto(url);
  await tab.waitForFunction(
    () => 'shown' in document.body.dataset || document.getElementById('problem').textContent,
    null, { polling: 250 });
  const problem = await tab.textContent('#problem');

  // Splats are sorted in a worker and the camera glides, so a picture counts once it stays.
  const settled = async (name) => {
    const style = '#view * { visibility: hidden !important } #view canvas { visibility: visible !important }';
    for (let last, still = 0, tries = 0; still < 3 && tries < 40; tries++) {
      await tab.waitForTimeout(400);
      const picture = await tab.screenshot({ path: `${folder}/${name}.png`, style });
      still = last?.equals(picture) ? still + 1 : 0;
      last = picture;
    }
  };
  if (!problem) {
    await settled('before');
    await tab.mouse.move(240, 180);
    await tab.mouse.down();
    await tab.mouse.move(340, 180, { steps: 4 });
    await tab.waitForTimeout(500);
    await tab.mouse.up();
    await settled('after');
  }
  // What a viewer might go on to load with no hash must not get as far as a request.
  await tab.evaluate(() => import('https://cdn.jsdelivr.net/npm/cesium@1/Build/Cesium/index.js').catch(() => {}));
  console.log(JSON.stringify({ title: await tab.title(), problem, outside, errors, fromCdn }));
} finally {
  await browser.close();
}
