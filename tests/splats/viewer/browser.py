"""Use a page as a person would, in one shared browser, with a local server for the CDN."""

import base64
import io
import json
import re
import shutil
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
from PIL import Image

from tests.support.outside import absent, node_modules

WIDTH, HEIGHT = 240, 180


class Browser:
    def __init__(self, program):
        if not (shutil.which("node") and (node_modules() / "playwright-core").exists()):
            absent("playwright-core is not installed: set SPLATFLOW_NODE_MODULES")
        script = Path(__file__).with_suffix(".mjs").read_text()
        self._node = subprocess.Popen(
            ["node", "--input-type=module", "-e", script, program],
            cwd=node_modules().parent,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            encoding="utf-8",
        )

    def close(self):
        self._node.communicate()

    def run(self, code):
        print(json.dumps(code), file=self._node.stdin, flush=True)
        outcome = json.loads(self._node.stdout.readline())
        assert "error" not in outcome, outcome["error"]
        return outcome.get("value")

    def call(self, function, *arguments):
        return self.run(f"return {function}(...{json.dumps(arguments)})")

    @contextmanager
    def at(self, url, width=WIDTH, height=HEIGHT):
        self.call("session.open", url, width, height)
        try:
            yield self
            assert self.run("return session.outside") == []
        finally:
            self.call("tab.close")

    @contextmanager
    def showing(self, url, *size):
        """Open a page that must come up with no complaint, and stay so."""
        with self.at(url, *size):
            self.wait_for("'shown' in document.body.dataset || !problem.hidden")
            assert self.text("#problem") == ""
            yield self
            assert (self.text("#problem"), self.run("return session.errors")) == ("", [])

    def wait_for(self, condition):
        test = json.dumps(f"window.problem && ({condition})")
        self.run(f"await tab.waitForFunction({test}, null, {{ polling: 200 }})")

    def text(self, selector):
        """Return what can be seen of an element."""
        is_seen = self.call("tab.isVisible", selector)
        return self.call("tab.innerText", selector) if is_seen else ""

    def note(self, count=1):
        """Wait for so many causes, which stand between a heading and some advice."""
        self.wait_for(f"problem.querySelectorAll('div').length > {count}")
        return self.text("#problem")

    def picture(self):
        data = base64.b64decode(self.call("session.picture"))
        return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"), float) / 255

    def drag(self, start, by, button="left"):
        self.call("tab.mouse.move", *start)
        self.call("tab.mouse.down", {"button": button})
        self.call("tab.mouse.move", *np.add(start, by).tolist(), {"steps": 2})
        self.call("tab.mouse.up", {"button": button})

    def scroll(self, at, notches):
        """Above 0 goes in."""
        self.call("tab.mouse.move", *at)
        for _ in range(abs(notches) // 4):
            self.call("tab.mouse.wheel", 0, -400 if notches > 0 else 400)

    def pinch(self, start, stop, factor):
        gaps, places = np.linspace(10, 10 * factor, 4), np.linspace(start, stop, 4).tolist()
        steps = [[(x - gap, y), (x + gap, y)] for gap, (x, y) in zip(gaps, places, strict=True)]
        self.call("session.touch", steps)


class Cdn(ThreadingHTTPServer):
    """Gives the installed packages at jsDelivr's paths. `change(name, data)` may alter a file."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _CdnHandler)
        self.url, self.asked = f"http://127.0.0.1:{self.server_address[1]}/npm/", []
        self.change = lambda name, data: data
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()


class _CdnHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.server.url + self.path.removeprefix("/npm/"))
        package, name = re.fullmatch(r"/npm/(.+)@[\d.]+/(.+)", self.path).groups()
        data = self.server.change(name, (node_modules() / package / name).read_bytes())
        with suppress(ConnectionError):
            self.send_response(200)
            self.send_header("Access-Control-Allow-Origin", "*")
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *_):
        pass
