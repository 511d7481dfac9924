"""Every published format of real scans, against splat-transform, gsply and GaussForge.

Each command has default options, and an empty folder to write in. The targets are the first scan's.
"""

import shutil
from pathlib import Path

from harness import (
    GAUSSFORGE,
    GSPLY,
    PEER,
    SPLATFLOW,
    as_ply,
    city,
    floor,
    measure,
    parser,
    report,
    side_by_side,
    work_folder,
)

PARTS = ("compressed", "spz", "sog", "unpack", "spz3")
NEED_NO_WARMING = ("peer", "gaussforge")
OURS = [*SPLATFLOW, "convert"]


class Race:
    def __init__(self, folder, repeats):
        self.folder, self.repeats = folder, repeats

    def run(self, title, entries, once=()):
        """Time the entries, each a command and the name of its output, and print what they cost."""
        outputs = {name: self.folder / name / file for name, (_, file) in entries.items()}
        commands = {name: [*command, outputs[name]] for name, (command, _) in entries.items()}

        def empty(name):
            shutil.rmtree(self.folder / name, ignore_errors=True)
            (self.folder / name).mkdir()

        # Ours and gsply's kernels are compiled, and the input is in the page cache.
        warmed = {
            name: command for name, command in commands.items() if name not in NEED_NO_WARMING
        }
        side_by_side(warmed, 1, empty)
        source, output = commands["ours"][-2:]
        read = source.parent if source.name == "lod-meta.json" else source
        commands["floor"] = floor(self.folder / "floor" / "copy", output, read)
        costs = side_by_side(commands, self.repeats, empty, once)
        print(title)
        for name, cost in costs.items():
            files = [at for at in (self.folder / name).rglob("*") if at.is_file()]
            print(
                f"  {name}: {cost.seconds:.2f} s, processor {cost.cpu_seconds:.1f} s, peak "
                f"{cost.peak_mb:,.0f} MB, {sum(at.stat().st_size for at in files) / 1e6:.1f} MB "
                f"written. {cost.stages}"
            )
            shutil.rmtree(self.folder / name)
        return {name: cost.seconds for name, cost in costs.items()}

    def against_peer(self, source, file, least, once=(), flags=()):
        entries = {"ours": ([*OURS, source], file), "peer": ([*PEER, *flags, source], file)}
        took = self.run(f"{source.name} to {file}", entries, once)
        report("  Times as fast as splat-transform", took["peer"] / took["ours"], at_least=least)


def compressed(race, source, target):
    file = "scan.compressed.ply"
    programs = {"ours": OURS, "peer": PEER, "gsply": GSPLY, "gaussforge": GAUSSFORGE}
    entries = {name: ([*program, source], file) for name, program in programs.items()}
    levelled = {"streamed": ("lod-meta.json", 0.45), "tiles": ("tileset.json", 0.35)}
    entries |= {name: ([*OURS, source], file) for name, (file, _) in levelled.items()}
    took = race.run(f"{source.name} to {file}, and to levels", entries)
    fastest = min(took["gsply"], took["gaussforge"])
    report("  Times as fast as splat-transform", took["peer"] / took["ours"], at_least=target(15))
    report("  Times as fast as gsply and GaussForge", fastest / took["ours"], at_least=target(3))
    for name, (file, most) in levelled.items():
        share = took[name] / took["peer"]
        report(f"  {file}: share of splat-transform's time", share, at_most=target(most))


def sog(race, source, target):
    race.against_peer(source, "scan.sog", target(25), once=["peer"])
    cost = measure([*OURS, source, output := race.folder / "scan.sog", "--memory", "1GB"])
    output.unlink()
    detail = f"({cost.seconds:.1f} s)"
    report("  Peak MB with --memory 1GB", cost.peak_mb, at_most=1000, detail=detail)


def spz3(race, source):
    entries = {
        "ours": ([*OURS, "--spz-version", 3, source], "scan.spz"),
        "gaussforge": ([*GAUSSFORGE, source], "scan.spz"),
    }
    took = race.run(f"{source.name} to SPZ 3", entries, once=["gaussforge"])
    report("  Times as fast as GaussForge", took["gaussforge"] / took["ours"], at_least=12)


def main():
    arguments = parser(__doc__)
    arguments.add_argument("scans", type=Path, nargs="+", help="folders of streamed SOG")
    arguments.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    arguments.add_argument("--repeats", type=int, default=3)
    chosen = arguments.parse_args()
    with work_folder(chosen.work) as folder, work_folder(None) as outputs:
        race = Race(outputs, chosen.repeats)
        for number, scan in enumerate(chosen.scans):
            source, target = as_ply(folder, scan, 0), (lambda _: None) if number else float
            if "compressed" in chosen.only:
                compressed(race, source, target)
            if "spz" in chosen.only:
                race.against_peer(source, "scan.spz", target(25), once=["peer"])
            if "sog" in chosen.only:
                sog(race, source, target)
            if "unpack" in chosen.only:
                race.against_peer(scan / "lod-meta.json", "scan.ply", target(5), flags=["-L", 0])
        if "spz3" in chosen.only:
            spz3(race, city(folder, 6_000_000, 3))


if __name__ == "__main__":
    main()
