// Use reports as a reader would, with a mouse and on a phone, and print what could be seen.
// Arguments: the Chromium to run, and the folder that has a report in each of those below.
import path from 'node:path';
import { pathToFileURL } from 'node:url';
import { chromium } from 'playwright-core';

const [executablePath, folder] = process.argv.slice(2);

function isOnScreen(element) {
  const box = element.getBoundingClientRect();
  const found = document.elementFromPoint(box.left + Math.min(box.width / 2, 20), box.top + 8);
  return box.height > 0 && element.contains(found);
}

// The name under a map, and the tile that the ring on that map is around.
function chosenTile() {
  const card = document.querySelector('.chosen:target');
  const ring = card.querySelector('circle').getBoundingClientRect();
  const link = document.elementFromPoint(ring.x + ring.width / 2, ring.y + ring.height / 2)?.closest('a');
  const ringed = link && document.querySelector(`.map a[href="${link.getAttribute('href')}"] title`);
  return { name: card.querySelector('strong').innerText, ringed: ringed?.textContent.split(':')[0] };
}

function illegible() {
  const faults = document.documentElement.scrollWidth > innerWidth ? ['the page'] : [];
  for (const card of document.querySelectorAll('.card')) {
    if (card.scrollWidth > card.clientWidth) faults.push(card.innerText.slice(0, 40));
  }
  for (const text of document.querySelectorAll('svg text')) {
    const [own, frame] = [text, text.ownerSVGElement].map((each) => each.getBoundingClientRect());
    const size = parseFloat(getComputedStyle(text).fontSize) * text.getScreenCTM().a;
    if (size < 9.5 || own.left < frame.left - 1 || own.right > frame.right + 1) faults.push(text.textContent);
  }
  return faults;
}

const browser = await chromium.launch({
  executablePath,
  args: ['--disable-background-networking', '--host-resolver-rules=MAP * ~NOTFOUND'],
});
try {
  const seen = {};
  for (const [device, width, hasTouch] of [['desktop', 1280, false], ['phone', 390, true]]) {
    const page = await browser.newPage({ viewport: { width, height: 800 }, hasTouch });
    const press = (target) => (hasTouch ? target.tap() : target.click());
    const own = seen[device] = { worst: [], illegible: [] };
    const open = async (name) => {
      await page.goto(pathToFileURL(path.join(folder, name, 'report.html')).href);
      own.illegible.push(...await page.evaluate(illegible));
    };

    await open('nasa');
    for (let place = 1; place <= 5; place++) {
      await press(page.locator(`#cause-1-${place} a`));
      own.worst.push({ ...await page.evaluate(chosenTile), shown: await page.locator(':target').evaluate(isOnScreen) });
    }
    const late = await page.locator('#cause-1-100 a').getAttribute('href');
    await press(page.locator(`.map a[href="${late}"] path`));
    own.tapped = (await page.evaluate(chosenTile)).name;
    await press(page.locator('.chosen:target a').first());
    own.entry = await page.locator(':target').evaluate(isOnScreen) && await page.innerText(':target');
    own.maps = await Promise.all(['.map', '.map .north', '.map .scale'].map((query) => page.locator(query).count()));

    await open('faults');
    own.listed = await page.locator('#cause-1 li').allInnerTexts();
    await press(page.locator('summary a[href="#cause-6"]').first());
    own.later = await page.locator('#cause-6 li').first().evaluate(isOnScreen);

    await open('stray');
    own.stray = await page.locator('.maps figure').last().evaluate((figure) => {
      const [map, tile, arrow, bar] = ['.map', 'a:not(.stray) path', '.stray path', '.scale polyline']
        .map((query) => figure.querySelector(query).getBoundingClientRect());
      return { text: figure.innerText, tile: tile.width / map.width, arrow: (arrow.x - map.x) / map.width,
        barInTiles: bar.width / tile.width, bar: figure.querySelector('.scale').textContent };
    });
  }
  console.log(JSON.stringify(seen));
} finally {
  await browser.close();
}
