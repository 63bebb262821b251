"""A plan as `fedmq node plan show` gives it."""

import textwrap

from fedmq.node.plans.assets import CHANGED, File
from fedmq.node.plans.characters import HIDDEN
from fedmq.node.plans.dossier import Dossier, warning
from fedmq.node.plans.summary import NO_PROOF
from fedmq.shared.plans import loading
from fedmq.shared.text import visible

_MOST_LISTED = 100  # marks


def facts(plan: Dossier) -> dict[str, object]:
    """For programs."""
    written = loading.summary(plan.source)
    return {
        "hash": plan.hash,
        "name": plan.name,
        "source": plan.source,
        "fixed": written.get("FIXED", "unknown"),
        "variable": written.get("VARIABLE", "unknown"),
        "does": plan.summary.does,
        "columns": plan.summary.columns,
        "leaves": plan.summary.leaves,
        "concerns": [vars(concern) for concern in plan.summary.concerns],
        "hidden": sum(mark.kind == HIDDEN for mark in plan.marks),
        "lookalikes": any(mark.kind != HIDDEN for mark in plan.marks),
        "marks": [vars(mark) for mark in plan.marks],
        "previous": plan.previous and plan.previous.earlier.hash,
        "diff": plan.previous.diff if plan.previous else [],
        "warnings": list(map(warning, plan.refusals)),
        "caution": plan.caution,
        "decisions": plan.decisions,
    }


def print_text(plan: Dossier) -> None:
    summary, written = plan.summary, facts(plan)
    print(visible(f"Plan {plan.name}, SHA-256 {plan.hash}"), end="\n\n")
    for sentence in (summary.does, summary.reads, f"What leaves: {summary.leaves}."):
        print(visible(sentence))
    for concern in summary.concerns:
        print(visible(f"Look at line {concern.line}. {concern.text}"))
    print(NO_PROOF, end="\n\n")
    for number, line in enumerate(plan.source.removesuffix("\n").split("\n"), 1):
        print(f"{number:>4} | {visible(line)}".rstrip())
    for compared in (*plan.refusals[:1], plan.previous):
        if compared and compared.diff:
            print(f"\nChanges since the {compared.standing} plan {compared.earlier.hash[:12]}:")
            print(*map(visible, compared.diff), sep="\n")
    print(visible(f"\nFields that can vary without a new approval: {written['variable']}", keep="\n"))
    print(visible(f"Fields that are fixed: {written['fixed']}"))
    files = {repr(file): file for of_request in plan.files for file in of_request}
    print("Assets, which `fedmq node plan asset HASH FILE_HASH` gives:" if files else "Assets: none")
    for file in files.values():
        _print_file(file)
    print()


def print_warnings(plan: Dossier) -> None:
    if plan.caution:
        print(f"\n{plan.caution}")
    for refusal in plan.refusals:
        print(f"\nWARNING: {visible(warning(refusal))}")
    if plan.marks:
        print("\nWARNING: the text may not be what it looks like. Hidden characters are shown above as <U+XXXX>.")
    for mark in plan.marks[:_MOST_LISTED]:
        print(f"  Line {mark.line}: {mark}")
    if len(plan.marks) > _MOST_LISTED:
        print(f"  --json has {len(plan.marks) - _MOST_LISTED:,} more.")


def _print_file(file: File) -> None:
    print(visible(f"  {file.path}"))
    for version in file.versions:
        state, asset = version.state.upper() if version.state == CHANGED else version.state, version.asset
        print(f"    {state}, {asset.size:,} bytes, SHA-256 {asset.sha256}{'' if version.is_here else ', not here'}")
        if version.diff:
            print(textwrap.indent("\n".join(map(visible, version.diff)), "      "))
