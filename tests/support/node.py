"""Run a script of ours against the npm packages that serve as peers."""

import json
import shutil
import subprocess
from pathlib import Path

from tests.support.outside import absent, node_modules


def run_node(script, package, *arguments):
    """Run the module at `script` as if it lay beside `package`, and return the JSON it prints."""
    if not (shutil.which("node") and (node_modules() / package).exists()):
        absent(f"{package} is not installed: set SPLATFLOW_NODE_MODULES")
    command = ["node", "--input-type=module", "-", *map(str, arguments)]
    done = subprocess.run(
        command,
        input=Path(script).read_text(),
        cwd=node_modules().parent,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout.splitlines()[-1])
