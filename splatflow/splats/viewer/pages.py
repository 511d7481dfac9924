"""The text of the pages."""

import re
from pathlib import Path
from typing import Any

import jinja2

from splatflow.splats.render.picture import BACKGROUND, checked_colour
from splatflow.splats.viewer.packages import Links

_FOLDER = Path(__file__).parent
_INDENT_OR_COMMENT = re.compile(r"^ *(?://.*\n)?", re.MULTILINE)
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FunctionLoader(
        lambda name: _INDENT_OR_COMMENT.sub("", (_FOLDER / name).read_text("utf-8"))
    ),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)


def page(template: str, title: str, links: Links, **values: Any) -> bytes:
    elsewhere = [link["url"] for link in links.values() if "://" in link["url"]]
    values |= {"title": title, "links": links, "elsewhere": elsewhere}
    values |= {"background": BACKGROUND, "colour": checked_colour(BACKGROUND)}
    return _TEMPLATES.get_template(f"{template}.html.jinja").render(values).encode(errors="replace")
