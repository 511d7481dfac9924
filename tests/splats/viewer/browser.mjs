// One headless Chromium for many tests. Each line of input is the body of a function, as JSON, and
// its result is a line of output. A request for any host but 127.0.0.1 is refused and listed.
import { createInterface } from 'node:readline';
import { chromium } from 'playwright-core';

const browser = await chromium.launch({
  executablePath: process.argv[1],
  args: ['--use-angle=swiftshader', '--enable-unsafe-swiftshader', '--disable-background-networking',
    '--disable-component-update', '--disable-sync', '--disable-quic'],
});
// One context, so that its pages share compiled shaders.
const context = await browser.newContext();
context.setDefaultTimeout(120000); // Drawing with no GPU is slow on a busy machine.
const session = { outside: [], errors: [] };
await context.route(({ protocol, hostname }) => protocol.startsWith('http') && hostname !== '127.0.0.1', (route) => {
  session.outside.push(route.request().url());
  return route.abort();
});
// With no GPU, frames at the full rate would take all the time there is.
await context.addInitScript(() => {
  const next = requestAnimationFrame, { getContext } = HTMLCanvasElement.prototype;
  let gl;
  HTMLCanvasElement.prototype.getContext = function (kind, options) {
    const made = getContext.call(this, kind, options);
    if (kind === 'webgl2' && this.isConnected) gl = made;
    return made;
  };
  window.requestAnimationFrame = (draw) => {
    if (gl && !gl.getParameter(gl.READ_FRAMEBUFFER_BINDING)) {
      gl.readPixels(0, 0, 1, 1, gl.RGBA, gl.UNSIGNED_BYTE, new Uint8Array(4)); // Waits for the frame.
    }
    return setTimeout(next, window.Cesium ? 150 : 50, draw);
  };
});

session.open = async (url, width, height) => {
  Object.assign(session, { outside: [], errors: [], tab: await context.newPage() });
  const { tab, errors } = session;
  await tab.setViewportSize({ width, height });
  tab.on('pageerror', (error) => errors.push(error.message));
  tab.on('response', (answer) => answer.ok() || errors.push(`${answer.status()} ${answer.url()}`));
  await tab.goto(url, { waitUntil: 'commit' });
};

// Splats are sorted in a worker and tiles arrive, so a picture counts once it stays for some frames.
session.picture = async () => {
  const style = '#notes, #view * { visibility: hidden !important } #view canvas { visibility: visible !important }';
  let last;
  for (let still = 0, tries = 0; still < 2 && tries < 40; tries++) {
    await session.tab.evaluate(async () => {
      for (let frame = 0; frame < 3; frame++) await new Promise(requestAnimationFrame);
    });
    const picture = await session.tab.screenshot({ style });
    still = last?.equals(picture) ? still + 1 : 0;
    last = picture;
  }
  return last.toString('base64');
};

// Each step has the places of all the fingers.
session.touch = async (steps) => {
  const device = await context.newCDPSession(session.tab);
  for (const [index, places] of [...steps, []].entries()) {
    const type = !index ? 'touchStart' : places.length ? 'touchMove' : 'touchEnd';
    await device.send('Input.dispatchTouchEvent', { type, touchPoints: places.map(([x, y], id) => ({ x, y, id })) });
  }
};

const AsyncFunction = (async () => {}).constructor;
for await (const line of createInterface({ input: process.stdin })) {
  const outcome = await AsyncFunction('session', 'tab', JSON.parse(line))(session, session.tab)
    .then((value) => ({ value }), (error) => ({ error: error.message }));
  console.log(JSON.stringify(outcome));
}
await browser.close();
