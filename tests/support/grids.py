"""Let PROJ see Debian's grids for a while, in a way that no other test notices."""

from contextlib import contextmanager
from pathlib import Path

import pyproj

from splatflow.place import route
from tests.support.outside import absent

EGM96 = Path("/usr/share/proj/egm96_15.gtx")


@contextmanager
def geoid_installed():
    if not EGM96.exists():
        absent("the EGM96 grid is absent: install proj-data")
    before = pyproj.datadir.get_data_dir()
    try:
        _forget()
        pyproj.datadir.append_data_dir(EGM96.parent)
        yield
    finally:
        pyproj.datadir.set_data_dir(before)
        _forget()


def _forget():
    for each in vars(route).values():
        getattr(each, "cache_clear", lambda: None)()
