"""What the summary says of a network of which some parts are left to its own framework."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from tuner.artifacts.mixed.stored import PACKAGES
from tuner.importers.stretches import CutNode, ModelStretch, NodeRole
from tuner.report.facts import Rows
from tuner.report.network import listed
from tuner.report.terminal import counted

_MAX_LISTED = 12


def left_parts(
    nodes: Sequence[CutNode], stretches: Sequence[ModelStretch], times_us: Sequence[float] | None
) -> list[dict[str, Any]]:
    """For each stretch that is left: its operators, why it is left, and its share of the time."""
    found = []
    for at, stretch in enumerate(stretches):
        if stretch.is_tuned:
            continue
        own = [nodes[n] for n in stretch.nodes if nodes[n].role is not NodeRole.REPEATED]
        faults = Counter((node.operator, node.reason) for node in own if node.reason)
        reasons = [f"{name}{f' ×{n}' * (n > 1)}: {why}" for (name, why), n in faults.items()]
        entry = {
            "operators": dict(Counter(node.operator for node in own)),
            "reasons": [*reasons, *filter(None, stretch.reasons)],
            "share": round(times_us[at] / sum(times_us), 4) if times_us else None,
        }
        found.append(entry)
    return found


def mixed_rows(
    peer: str, parts: Sequence[dict[str, Any]], tuned: int, changed: Sequence[str]
) -> Rows:
    shares = [part["share"] for part in parts if part["share"] is not None]
    where = (
        f"{counted(len(parts), 'part')} in {peer}, beside {tuned} tuned"
        if tuned
        else f"all of it runs in {peer}"
    )
    lines = [where + (f", with {sum(shares):.0%} of the time" if shares and tuned else "")]
    for part in sorted(parts, key=lambda part: -(part["share"] or 0))[:_MAX_LISTED]:
        share = f"{part['share']:.1%}, " if part["share"] is not None else ""
        reasons = "; ".join(part["reasons"]) or ", ".join(part["operators"]) or "constant outputs"
        lines.append(f"{share}{counted(sum(part['operators'].values()), 'node')}: {reasons:.400}")
    if len(parts) > _MAX_LISTED:
        lines.append(f"and {len(parts) - _MAX_LISTED} more")
    needs = f"{PACKAGES[peer]} to load, beside numpy. There is no nltsp.h, because C has no {peer}"
    changes = [f"{', '.join(changed):.400}, in each call"] if changed else []
    return [*listed("left", lines if parts else []), *listed("changes", changes), ("needs", needs)]
