// Fly over a terrain in headless Chromium. After each move it saves a picture, and notes what the
// page says. A request for anything but the page's own server is refused, and listed.
import { chromium } from 'playwright-core';

const [program, url, folder, turn] = process.argv.slice(2);
const browser = await chromium.launch({
  executablePath: program,
  args: ['--use-angle=swiftshader', '--enable-unsafe-swiftshader', '--disable-background-networking',
    '--disable-component-update', '--disable-sync', '--disable-quic'],
});
try {
  const tab = await browser.newPage({ viewport: { width: 560, height: 480 }, hasTouch: true });
  tab.setDefaultTimeout(120000); // Drawing with no GPU is slow on a busy machine.
  const errors = [], seen = {};
  await tab.context().route((asked) => !asked.href.startsWith(url), (route) => {
    errors.push(route.request().url());
    return route.abort();
  });
  tab.on('pageerror', (error) => errors.push(error.message));
  tab.on('response', (answer) => answer.ok() || errors.push(`${answer.status()} ${answer.url()}`));
  const note = async (name) => {
    await tab.evaluate(() => new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done))));
    await tab.waitForFunction(
      () => 'shown' in document.body.dataset || document.getElementById('problem').textContent);
    await tab.screenshot({ path: `${folder}/${name}.png` });
    seen[name] = await tab.evaluate(() => ({
      level: Number(document.body.dataset.shown),
      rows: document.querySelector('canvas').clientHeight,
      ...Object.fromEntries(['place', 'window', 'problem'].map((id) => [id, document.getElementById(id).textContent])),
    }));
  };
  const session = await tab.context().newCDPSession(tab);
  const touch = async (from, to) => {
    for (const [type, points] of [['touchStart', from], ['touchMove', to], ['touchEnd', []]]) {
      await session.send('Input.dispatchTouchEvent', { type, touchPoints: points.map(([x, y], id) => ({ x, y, id })) });
    }
  };

  await tab.goto(url);
  await tab.waitForSelector('body[data-shown], #problem:not(:empty)');
  await tab.mouse.move(330, 140);
  await note('first');
  await tab.mouse.wheel(0, -Number(turn));
  await note('zoomed');
  await tab.mouse.down();
  await tab.mouse.move(230, 200, { steps: 2 });
  await tab.mouse.up();
  await note('dragged');
  await touch([[200, 200]], [[300, 200]]);
  await note('swiped');
  await touch([[230, 200], [330, 200]], [[180, 200], [380, 200]]);
  await note('pinched');
  await tab.locator('#tilt').fill('55');
  await tab.touchscreen.tap(100, 60);
  await note('tilted');
  await tab.touchscreen.tap(400, 300);
  await note('nearer');
  await tab.tap('#reset');
  await note('reset');
  console.log(JSON.stringify({ title: await tab.title(), errors, seen }));
} finally {
  await browser.close();
}
