"""Apply every rule, trace each finding to its cause, and rank the causes."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from splatflow.core.arrays import Array
from splatflow.core.wording import counted
from splatflow.lod.judge.costs import Viewer
from splatflow.lod.judge.faults import faults
from splatflow.lod.judge.findings import (
    WORST_NAMED,
    Cause,
    Finding,
    Offender,
    RuleCheck,
    Tier,
    levels_in_words,
)
from splatflow.lod.judge.switching import DistanceRule, Switching
from splatflow.lod.judge.transitions import transitions_of
from splatflow.lod.judge.tree import TileTree
from splatflow.lod.judge.waste import waste
from splatflow.lod.measure.tables import Tables
from splatflow.lod.rules import RULES, LodRules, fails

_TIMING = {
    1: "Detail arrives late, and the coarser level is seen too close",
    -1: "Detail is fetched early, before it can be seen",
    0: "The size or the detail does not suit the distance at which the level refines",
}


@dataclass(frozen=True)
class Verdict:
    findings: list[Finding]
    """By level."""
    causes: list[Cause]
    """The one that matters most first."""
    marked: list[RuleCheck]
    """The rules that single out tiles, as opposed to those on a whole level's distance."""


class _Entry(NamedTuple):
    tier: Tier
    cause: Cause
    findings: list[Finding]


def viewer_of(tables: Tables, rules: LodRules) -> Viewer:
    with np.errstate(all="ignore"):
        tree = TileTree(tables)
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

    for check in (*faults(viewer), *waste(viewer)):
        if check.id in rules.ignore or not check.breaks.any():
            continue
        impact, own = check.impact(), check.breaks.copy()
        advice = f"{check.advice} {impact.words}".strip()
        findings = []
        for rows in _by_level(tree, check):
            finding = _finding(tree, check, rows, advice)
            if check.id == "GeometricErrorNotDecreasing" and is_folded(finding, rows):
                own[rows] = False
            else:
                findings.append(finding)
        if findings:
            if check.explains is not None:
                blame[check.explains & (blame < 0)] = len(entries)
            entries.append(_entry(tree, check, own, findings, impact.share))
            marked.append(check._replace(breaks=own))

    switching = Switching(viewer, blame >= 0)
    timings: dict[int, list[tuple[DistanceRule, Array, Finding]]] = defaultdict(list)
    for rule in switching.distance_rules:
        for rows in _by_level(tree, rule.check):
            finding = _finding(tree, rule.check, rows, "")
            if not is_folded(finding, rows):
                rows = rows[blame[rows] < 0]
                finding = replace(finding, advice=switching.advice(rule, rows))
                timings[switching.direction(rule, rows)].append((rule, rows, finding))
    entries += [_timing_entry(tree, switching, *item) for item in timings.items()]

    entries.sort(key=lambda entry: (entry.tier, -entry.cause.share))
    findings = [
        replace(finding, rank=rank, fails=fails(finding.fault, rules.fail_on))
        for rank, entry in enumerate(entries, 1)
        for finding in entry.findings
    ]
    findings.sort(key=lambda finding: (finding.level, RULES.index(finding.id)))
    return Verdict(findings, [entry.cause for entry in entries], marked)


def _by_level(tree: TileTree, check: RuleCheck) -> Iterator[Array]:
    rows = np.flatnonzero(check.breaks)
    for level in sorted(set(tree.level[rows].tolist())):
        yield rows[tree.level[rows] == level]


def _finding(tree: TileTree, check: RuleCheck, rows: Array, advice: str) -> Finding:
    """Describe some of the tiles that break a rule, against all tiles of their levels."""
    here = np.isin(tree.level, tree.level[rows], kind="table")
    total = int(np.count_nonzero(here & (tree.is_node | check.breaks)))
    ranked, names = rows[np.argsort(-check.badness[rows], kind="stable")], tree.tiles["name"]
    worst = [
        Offender(names[row], float(check.values[row]), _detail(tree, check, row))
        for row in ranked[:WORST_NAMED].tolist()
    ]
    complaint = check.complaint if isinstance(check.complaint, str) else check.complaint(rows)
    return Finding(
        id=check.id,
        level=int(tree.level[rows[0]]),
        count=len(rows),
        summary=f"{len(rows):,} of {counted(total, tree.tables.noun)}: {complaint}.",
        advice=advice,
        worst=tuple(worst),
        fault=bool((check.breaks & check.faulty)[rows].any()),
        tiles=tuple(names[ranked]),
        rows=ranked,
    )


def _detail(tree: TileTree, check: RuleCheck, row: int) -> str:
    figure = check.figure(row)
    return figure if check.names_itself else f"{tree.tiles['name'][row]} ({figure})"


def _entry(
    tree: TileTree, check: RuleCheck, own: Array, findings: list[Finding], share: float
) -> _Entry:
    whole = _finding(tree, check, np.flatnonzero(own), findings[0].advice)
    if whole.fault:
        # What is not drawn costs nothing, so a fault weighs as the tiles that it puts at risk.
        share = float(np.count_nonzero((own | tree.below(own)) & tree.is_node))
        share /= max(int(tree.is_node.sum()), 1)
    cause = Cause(
        rules=(check.id,),
        levels=tuple(finding.level for finding in findings),
        fault=whole.fault,
        summary=whole.summary,
        worst=whole.worst,
        advice=whole.advice,
        share=share,
        rows=whole.rows,
        detail=partial(_detail, tree, check),
    )
    return _Entry(Tier.FAULT if whole.fault else check.tier, cause, findings)


def _timing_entry(
    tree: TileTree,
    switching: Switching,
    direction: int,
    parts: list[tuple[DistanceRule, Array, Finding]],
) -> _Entry:
    findings = [finding for _, _, finding in parts]
    if direction:
        knobs = tuple(sorted({int(switching.knobs(rule)[rows[0]]) for rule, rows, _ in parts}))
        share, words = switching.effect(knobs)
        advice = f"{switching.change(knobs)} {words}"
    else:
        levels: dict[str, set[int]] = defaultdict(set)
        for rule, rows, finding in parts:
            levels[switching.remedy(rule, rows)].add(finding.level)
        share, words = switching.fetched_early([part[:2] for part in parts])
        remedies = (
            f"At {levels_in_words(tuple(sorted(at)))}, {remedy}." for remedy, at in levels.items()
        )
        advice = " ".join([*remedies, words]).strip()
    widest, _, largest = max(parts, key=lambda part: part[2].count)
    cause = Cause(
        rules=tuple(dict.fromkeys(finding.id for finding in findings)),
        levels=tuple(sorted({finding.level for finding in findings})),
        fault=False,
        summary=f"{_TIMING[direction]}. At level {largest.level}, {largest.summary}",
        worst=largest.worst,
        advice=advice,
        share=share,
        rows=largest.rows,
        detail=partial(_detail, tree, widest.check),
    )
    return _Entry(Tier.TUNING, cause, findings)
