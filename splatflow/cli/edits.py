"""The edit flags of `splatflow convert`."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from splatflow.cli.options import usage_checked
from splatflow.engine.resources import Resources

if TYPE_CHECKING:
    import xarray as xr

Edit = Callable[["xr.Dataset"], "xr.Dataset"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "edits", "Edits apply in the order of this list, whatever their order on the command line."
    )

    def numbers(flag: str, metavar: str, description: str, **settings: Any) -> None:
        parse = usage_checked(partial(_numbers, metavar))
        group.add_argument(flag, type=parse, metavar=metavar, help=description, **settings)

    numbers(
        "--crop-box",
        "X0,Y0,Z0,X1,Y1,Z1",
        "keep what is between the lowest corner and the highest, in the input's world "
        "coordinates; -inf and inf leave a side open",
        action="append",
    )
    numbers("--crop-sphere", "X,Y,Z,RADIUS", "keep what is in the sphere", action="append")
    group.add_argument(
        "--crop-outside", action="store_true", help="keep what is outside every crop instead"
    )
    group.add_argument(
        "--where",
        action="append",
        metavar="CONDITION",
        help="keep what meets a condition on opacity, scale, red, green, blue, x, y and z, such "
        "as 'opacity > 0.05 and scale < 2'",
    )
    group.add_argument(
        "--drop-invalid",
        action="store_true",
        help="drop splats with a NaN, a zero quaternion or a meaningless infinity",
    )
    group.add_argument("--drop-floaters", action="store_true", help="drop isolated splats")
    group.add_argument(
        "--floater-strength",
        type=float,
        metavar="S",
        help="above 1 drops more floaters, and below 1 fewer (default: 1)",
    )
    group.add_argument(
        "--sh-degree",
        type=int,
        choices=range(5),
        metavar="N",
        help="drop the bands of harmonics above this degree, from 0 to 4",
    )
    numbers("--scale", "FACTOR", "scale about the cloud's origin", action=_Once)
    numbers(
        "--rotate",
        "X,Y,Z",
        "rotate about the origin, by degrees about the fixed x, y and z axes in turn",
        action=_Once,
    )
    numbers("--translate", "X,Y,Z", "shift; past 8192 it moves the origin instead", action=_Once)
    group.add_argument(
        "--keep-origin", action="store_true", help="add even such a shift to the positions"
    )
    group.add_argument(
        "--decimate",
        metavar="N|P%",
        help="merge similar splats until this many, or this share of them, remain",
    )


def computes(arguments: argparse.Namespace) -> bool:
    """Whether an edit does its work before the output is begun."""
    return bool(arguments.drop_floaters or arguments.decimate is not None)


def edits_from(arguments: argparse.Namespace, resources: Resources) -> list[Edit]:
    """Return the edits in order, having checked them all. Modules are imported as needed."""
    for flag, given, needed, present in (
        (
            "--crop-outside",
            arguments.crop_outside,
            "--crop-box or --crop-sphere",
            arguments.crop_box or arguments.crop_sphere,
        ),
        (
            "--floater-strength",
            arguments.floater_strength is not None,
            "--drop-floaters",
            arguments.drop_floaters,
        ),
        ("--keep-origin", arguments.keep_origin, "--translate", arguments.translate),
    ):
        if given and not present:
            arguments.parser.error(f"{flag} needs {needed}")

    from splatflow.splats.edits import conditions, filters, shapes, transforms

    edits: list[Edit] = []
    crop = partial(filters.crop, outside=arguments.crop_outside)
    for corners in arguments.crop_box or ():
        edits.append(partial(crop, box=shapes.Box.of((corners[:3], corners[3:]))))
    for *centre, radius in arguments.crop_sphere or ():
        edits.append(partial(crop, sphere=shapes.Sphere.of((centre, radius))))
    for text in arguments.where or ():
        conditions.parse_condition(text)
        edits.append(partial(filters.keep_where, condition=text))
    if arguments.drop_invalid:
        edits.append(filters.drop_invalid)
    if arguments.drop_floaters:
        from splatflow.splats.edits.floaters import check_strength, drop_floaters

        strength = 1.0 if arguments.floater_strength is None else arguments.floater_strength
        edits.append(partial(drop_floaters, strength=check_strength(strength), resources=resources))
    if arguments.sh_degree is not None:
        edits.append(partial(transforms.limit_sh_degree, degree=arguments.sh_degree))
    if arguments.scale or arguments.rotate or arguments.translate:
        (factor,), still = arguments.scale or (1.0,), (0, 0, 0)
        moves = transforms.Similarity.of(
            factor, arguments.rotate or still, arguments.translate or still
        )
        edits.append(
            partial(transforms.transform, **moves._asdict(), keep_origin=arguments.keep_origin)
        )
    if arguments.decimate is not None:
        from splatflow.splats.levels.decimation import decimate, parse_target

        edits.append(partial(decimate, **parse_target(arguments.decimate), resources=resources))
    return edits


class _Once(argparse.Action):
    """A second `--rotate` looks as if it would follow the first, so it must not replace it."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        if getattr(namespace, self.dest) is not None:
            raise argparse.ArgumentError(self, "may be given only once")
        setattr(namespace, self.dest, values)


def _numbers(form: str, text: str) -> tuple[float, ...]:
    count = form.count(",") + 1
    try:
        values = tuple(map(float, text.split(",")))
    except ValueError:
        values = ()
    if len(values) != count:
        wanted = f"{count} numbers with commas between, {form}" if count > 1 else "one number"
        raise ValueError(f"{text!r:.80} is not {wanted}")
    return values
