"""Apply every rule, trace each finding to its cause, and rank the causes."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from splatflow.core.wording import counted
from splatflow.formats.gltf.buffers import Array
from splatflow.lod.judge.costs import Viewer
from splatflow.lod.judge.faults import faults
from splatflow.lod.judge.findings import Breach, Cause, Finding, Offender, Tier, levels_in_words
from splatflow.lod.judge.switching import Demand, Switching
from splatflow.lod.judge.transitions import transitions_of
from splatflow.lod.judge.tree import Tree
from splatflow.lod.judge.waste import waste
from splatflow.lod.measure.tables import Tables
from splatflow.lod.rules import RULES, LodRules, fails

WORST_NAMED = 5
_TIMING = {
    1: "Detail arrives late, and the coarser level is seen too close",
    -1: "Detail is fetched early, before it can be seen",
    0: "The size or the detail does not suit the distance at which the level gives way",
}


@dataclass(frozen=True)
class Verdict:
    findings: list[Finding]
    """By level."""
    causes: list[Cause]
    """The one that matters most first."""
    marked: list[Breach]
    """The rules that single out tiles, as opposed to those on a whole level's distance."""


class _Entry(NamedTuple):
    tier: Tier
    cause: Cause
    findings: list[Finding]


def viewer_of(tables: Tables, rules: LodRules) -> Viewer:
    with np.errstate(all="ignore"):
        tree = Tree(tables)
        return Viewer(tree, transitions_of(tree, rules), rules)


@np.errstate(all="ignore")
def judge(viewer: Viewer) -> Verdict:
    tree, rules = viewer.tree, viewer.rules
    entries: list[_Entry] = []
    marked = []
    blame = np.full(tree.count, -1)
    """The entry that explains each tile's error or distances."""

    def is_folded(finding: Finding, rows: Array) -> bool:
        """File a finding under another rule's cause, if all its tiles follow from such."""
        if (blame[rows] < 0).any():
            return False
        entry = entries[blame[rows[0]]]
        advice = f"This follows from {entry.cause.rules[0]}. Mend that first."
        entry.findings.append(replace(finding, advice=advice, fault=False))
        return True

    for breach in (*faults(viewer), *waste(viewer)):
        if breach.id in rules.ignore or not breach.breaks.any():
            continue
        stake, own = breach.stake(), breach.breaks.copy()
        advice = f"{breach.advice} {stake.words}".strip()
        findings = []
        for rows in _by_level(tree, breach):
            finding = _finding(tree, breach, rows, advice)
            if breach.id == "GeometricErrorNotDecreasing" and is_folded(finding, rows):
                own[rows] = False
            else:
                findings.append(finding)
        if findings:
            if breach.explains is not None:
                blame[breach.explains & (blame < 0)] = len(entries)
            entries.append(_entry(tree, breach, own, findings, stake.share))
            marked.append(breach._replace(breaks=own))

    switching = Switching(viewer, blame >= 0)
    timings: dict[int, list[tuple[Demand, Array, Finding]]] = defaultdict(list)
    for demand in switching.demands:
        for rows in _by_level(tree, demand.breach):
            finding = _finding(tree, demand.breach, rows, "")
            if not is_folded(finding, rows):
                rows = rows[blame[rows] < 0]
                finding = replace(finding, advice=switching.advice(demand, rows))
                timings[switching.direction(demand, rows)].append((demand, rows, finding))
    entries += [_timing_entry(switching, *item) for item in timings.items()]

    entries.sort(key=lambda entry: (entry.tier, -entry.cause.share))
    findings = [
        replace(finding, rank=rank, fails=fails(finding.fault, rules.fail_on))
        for rank, entry in enumerate(entries, 1)
        for finding in entry.findings
    ]
    findings.sort(key=lambda finding: (finding.level, RULES.index(finding.id)))
    return Verdict(findings, [entry.cause for entry in entries], marked)


def _by_level(tree: Tree, breach: Breach) -> Iterator[Array]:
    rows = np.flatnonzero(breach.breaks)
    for level in sorted(set(tree.level[rows].tolist())):
        yield rows[tree.level[rows] == level]


def _finding(tree: Tree, breach: Breach, rows: Array, advice: str) -> Finding:
    """Describe some of the tiles that break a rule, against all tiles of their levels."""
    here = np.isin(tree.level, tree.level[rows], kind="table")
    total = int(np.count_nonzero(here & (tree.is_node | breach.breaks)))
    worst = []
    for row in rows[np.argsort(-breach.badness[rows], kind="stable")[:WORST_NAMED]].tolist():
        name, figure = tree.tiles["name"][row], breach.figure(row)
        detail = figure if breach.names_itself else f"{name} ({figure})"
        worst.append(Offender(name, float(breach.values[row]), detail))
    complaint = breach.complaint if isinstance(breach.complaint, str) else breach.complaint(rows)
    return Finding(
        id=breach.id,
        level=int(tree.level[rows[0]]),
        count=len(rows),
        summary=f"{len(rows):,} of {counted(total, tree.tables.noun)}: {complaint}.",
        advice=advice,
        worst=tuple(worst),
        fault=bool((breach.breaks & breach.faulty)[rows].any()),
    )


def _entry(tree: Tree, breach: Breach, own: Array, findings: list[Finding], share: float) -> _Entry:
    whole = _finding(tree, breach, np.flatnonzero(own), findings[0].advice)
    if whole.fault:
        # What is not drawn costs nothing, so a fault weighs as the tiles that it puts at risk.
        share = float(np.count_nonzero((own | tree.below(own)) & tree.is_node))
        share /= max(int(tree.is_node.sum()), 1)
    cause = Cause(
        rules=(breach.id,),
        levels=tuple(finding.level for finding in findings),
        fault=whole.fault,
        summary=whole.summary,
        worst=whole.worst,
        advice=whole.advice,
        share=share,
    )
    return _Entry(Tier.FAULT if whole.fault else breach.tier, cause, findings)


def _timing_entry(
    switching: Switching, direction: int, parts: list[tuple[Demand, Array, Finding]]
) -> _Entry:
    findings = [finding for _, _, finding in parts]
    if direction:
        knobs = tuple(sorted({int(switching.knobs(demand)[rows[0]]) for demand, rows, _ in parts}))
        share, words = switching.effect(knobs)
        advice = f"{switching.change(knobs)} {words}"
    else:
        levels: dict[str, set[int]] = defaultdict(set)
        for demand, rows, finding in parts:
            levels[switching.remedy(demand, rows)].add(finding.level)
        share, words = switching.fetched_early([part[:2] for part in parts])
        remedies = (
            f"At {levels_in_words(tuple(sorted(at)))}, {remedy}." for remedy, at in levels.items()
        )
        advice = " ".join([*remedies, words]).strip()
    largest = max(findings, key=lambda finding: finding.count)
    cause = Cause(
        rules=tuple(dict.fromkeys(finding.id for finding in findings)),
        levels=tuple(sorted({finding.level for finding in findings})),
        fault=False,
        summary=f"{_TIMING[direction]}. At level {largest.level}, {largest.summary}",
        worst=largest.worst,
        advice=advice,
        share=share,
    )
    return _Entry(Tier.TUNING, cause, findings)
