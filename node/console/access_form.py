"""The fields that say who may do what with a dataset."""

from collections.abc import Collection

from fedmq.node.console import forms
from fedmq.node.console.context import site
from fedmq.node.state.ledger import Budget
from fedmq.shared.serde.messages import EVERYONE


def researchers(named_before: Collection[str] = ()) -> dict[str, str]:
    """Those who can be chosen, each with a remark."""
    members = site().researchers() or []
    strangers = {name: "is not on the roster" for name in named_before if name not in (EVERYONE, *members)}
    return {**dict.fromkeys(sorted(members), ""), **strangers, EVERYONE: "Every researcher, also those who join later"}


def access(named_before: Collection[str] = ()) -> dict[str, list[str]]:
    chosen = forms.texts("researchers")
    if unknown := [name for name in chosen if name not in researchers(named_before)]:
        raise forms.Mend("researchers", f"No researcher on the roster is named {unknown[0]}.")
    return {"researchers": chosen, "allow": forms.texts("allow")}


def budget(has_one: bool = False) -> Budget | None:
    given = Budget.of(forms.number("epsilon"), forms.number("delta"))
    if given and not has_one and not forms.texts("for_good"):
        raise forms.Mend(
            "for_good", "A budget cannot be taken away again. Tick this, or leave Epsilon and Delta empty."
        )
    return given
