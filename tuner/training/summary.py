"""The JSON, the summary and the report of a fused training step."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nltsp.errors import byte_size
from nltsp.ir.target import Target
from nltsp.outcome import Source
from tuner.report.chart import figure
from tuner.report.page import write_page
from tuner.training.candidates import Attempt, FusionCandidate
from tuner.training.ops import Op
from tuner.training.session import Findings

# Filling in the loss's gradient, and the least that an update can take.
_BESIDE_INDUCTORS = 2


def as_json(findings: Findings, target: Target) -> dict[str, Any]:
    before, after = findings.costs
    is_estimate, evidence = findings.source is Source.ESTIMATED, findings.evidence
    estimates = [(c.step_us, c.device_us) if is_estimate else (None, None) for c in (before, after)]
    step_us, device_us = zip(*estimates, strict=True)
    step_us = findings.wall_us or step_us
    return {
        "target": str(target),
        "source": findings.source.value,
        "verified": findings.verified.value,
        "rehearsed": findings.is_rehearsed,
        "launches_before": before.launches,
        "launches_after": after.launches,
        "launches_per_tensor": before.launches + findings.per_tensor,
        "launches_inductor": len(evidence.kernels) + _BESIDE_INDUCTORS if evidence else None,
        "bytes_before": before.moved_bytes,
        "bytes_after": after.moved_bytes,
        "step_before_us": step_us[0],
        "step_after_us": step_us[1],
        "kernels_before_us": device_us[0],
        "kernels_after_us": device_us[1],
        "products_us": findings.products.device_us if is_estimate else None,
        "kernels": findings.kernels,
        "package": str(findings.package),
        "intents": [_candidate(each, findings) for each in findings.candidates],
    }


def rows(data: dict[str, Any]) -> list[tuple[str, str]]:
    def fall(key: str, show: Any) -> str:
        before, after = (data[key.format(side)] for side in ("before", "after"))
        return f"{show(before)} → {show(after)} ({before / max(after, 1e-9):.2f}×)"

    def microseconds(time_us: float) -> str:
        return f"{figure(time_us)} µs"

    inductor = data["launches_inductor"]
    gpu = f"; TorchInductor has {inductor} on a GPU" if inductor else ""
    found = [
        ("launches", f"{fall('launches_{}', str)}, outside matmuls and convolutions{gpu}"),
        ("bytes", fall("bytes_{}", byte_size)),
    ]
    if data["source"] == Source.ESTIMATED:
        found += [
            ("step", f"{fall('step_{}_us', microseconds)}, estimated with the host's launches"),
            ("", f"{fall('kernels_{}_us', microseconds)}, estimated on the device alone"),
        ]
    elif data["step_after_us"]:
        found.append(("step", f"{fall('step_{}_us', microseconds)}, measured"))
    counts = Counter(candidate["outcome"] for candidate in data["intents"])
    where = "on the NPU" if data["verified"] == "device" else "in the vendor's interpreter"
    whole = ", and the whole step on the CPU" if data["rehearsed"] else ""
    return [
        *found,
        ("intents", ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())),
        ("checked", f"each rewrite {where}{whole}"),
        ("package", data["package"]),
    ]


def write_report(out: Path, title: str, data: dict[str, Any]) -> Path | None:
    return write_page(
        out, "step.html", title=f"{title} on {data['target']}", rows=rows(data), data=data
    )


def outcome(candidate: FusionCandidate) -> str:
    if candidate.attempts:
        return "kept" if candidate.kept else "dropped"
    return "left" if candidate.kind in ("left", "update") else "moved"


def operators(ops: Sequence[Op]) -> str:
    counts = Counter(op.word.strip("_") for op in ops)
    return ", ".join(f"{word} ×{count}" if count > 1 else word for word, count in counts.items())


def _candidate(candidate: FusionCandidate, findings: Findings) -> dict[str, Any]:
    places, kernels = (
        (findings.evidence.places, findings.evidence.kernels) if findings.evidence else ({}, ())
    )
    own = sorted({places[op] for op in candidate.ops if op in places})
    is_epilogue = any(op in candidate.products for attempt in candidate.kept for op in attempt.ops)
    shown = findings.source is not Source.PREDICTED
    return {
        "phase": candidate.ops[0].phase.value if candidate.ops else "update",
        "kind": "epilogue" if is_epilogue else candidate.kind,
        "operators": operators(candidate.ops),
        "size": str(
            max(
                (view for op in candidate.ops for view in op.made), key=lambda v: v.size, default=""
            )
        ),
        "evidence": [f"kernel {at + 1}: {', '.join(kernels[at].operators)}" for at in own],
        "outcome": outcome(candidate),
        "reason": candidate.reason,
        "attempts": [_attempt(each, shown) for each in candidate.attempts],
    }


def _attempt(attempt: Attempt, shows_times: bool) -> dict[str, Any]:
    return {
        "proposal": attempt.how,
        "operators": operators(attempt.ops),
        "kept": not attempt.refusal,
        "reason": attempt.refusal,
        "eager_us": attempt.eager_us if shows_times else None,
        "fused_us": attempt.fused_us if shows_times else None,
    }
