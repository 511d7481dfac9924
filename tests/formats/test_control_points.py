"""The file of control points means the same however a spreadsheet saved it, or is refused."""

import numpy as np
import pytest

from splatflow.core.text import decode_text
from splatflow.formats.control_points import parse_control_points
from splatflow.formats.damage import DamagedError

NAMES = "name;x;y;z;easting;northing;height\n"
ROW = [[1.234, -2, 0.5, 691_000.25, 5_335_000.5, 1520.125]]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "name,x,y,z,easting,northing,height\r\nSüd,1.234,-2,.5,691000.25,5335000.5,1520.125\r\n",
        NAMES + "Süd;1,234;-2;0,5;691.000,25;5.335.000,5;1.520,125\n;;;;;;\n",
        NAMES + "Süd;1,234;-2;5,0E-01;691\xa0000,25;5 335 000,5;1520,125",
        NAMES + "Süd;1.234;-2;0.5;691’000.25;53,35,000.5;1,520.125\n\nMeasured on Monday\n",
        'NAME,X,Y,Z,Easting,Northing,Height\nSüd,"1,234",-2,"0,5","691000,25","5335000,5","1520,125"',
        "sep=;\nSite 4, north\n\nH [m];Note;N;E;Z;Y;X;Label\n"
        '1520,125;"a;\nb";5335000,5;691000,25;0,5;-2;1,234;Süd',
        "id\tx\ty\tz\teasting (m)\tnorthing (m)\theight_m\t\rSüd\t1,234\t-2\t0,5\t691000,25\t"
        "5335000,5\t1520,125\t\r",
        "# name x y z east north elev\nSüd  1.234 -2 0.5 691000.25 5335000.5 1520.125\n",
    ],
)
def test_every_locale_gives_the_same_numbers(text, encoding):
    table = parse_control_points(decode_text(text.encode(encoding)))
    assert table.names == ["Süd"]
    assert np.column_stack([table.scanned, table.surveyed]).tolist() == ROW


def test_exiftools_own_spelling_is_read():
    table = parse_control_points(
        "SourceFile,GPSLatitude,GPSLongitude,GPSAltitude\n"
        'a.jpg,"33 deg 30\' 36.00"" S","70 deg 15\' 0.00"" W",12.5 m Below Sea Level\n'
    )
    np.testing.assert_allclose(table.surveyed, [[-70.25, -33.51, -12.5]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (NAMES + "a;1.234;2;3;4;5;6", "'1.234' as x in line 2, which may be 1.234 or 1234"),
        (NAMES + "a;1,234;2.5;3,5;4;5;6", "may be 1.234 or 1234"),
        (NAMES + "a;1.5;2;3;4;5;6\nb;1,5;2;3;4;5;6", "line 3, whose decimal mark is not"),
        (NAMES + "a;1;2;3;4;#REF!;6", "'#REF!' as northing in line 2, which is no number"),
        (NAMES + "a;1;2;3;4;5;", "no height in line 2"),
        (NAMES + "a;1;;3;4;5;6", "no y in line 2"),
        (NAMES + "a;1;2;3;4;5;1e999", "inf as height"),
        (NAMES.replace(";", ",") + "a,1,5,2,3,4,5,6", "8 values in line 2, under 7"),
        ("x,y,z,easting,height\n1,2,3,4,5", "no column northing"),
        ("1,2,3,4,5,6\n", "no column x, y, z, easting"),
        ("x,y,z,e,n,elev,alt\n1,2,3,4,5,6,7", "several columns for height"),
        ("x,y,z,lon,lat,h\n1,2,3,40,120,6", "no latitude in degrees"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(text, message):
    with pytest.raises(DamagedError, match=message):
        parse_control_points(text)
