"""A plan in plain words, from the look of its text. A plan that is written to mislead can mislead this too."""

import ast
import itertools
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from fedmq.node.plans import concerns
from fedmq.node.plans.concerns import Concern
from fedmq.shared import syntax
from fedmq.shared.data.spelling import Spelled
from fedmq.shared.optim.aux_variables import may_use_declearn
from fedmq.shared.plans import loading
from fedmq.shared.text import in_bytes, listed, plain, shortened

NO_PROOF = "This summary is an aid, not a proof. It goes by the look of the text, and only the text says what will run."
_NOT_LAYERS = re.compile(r"Sequential|Module.*|Parameter.*|.*Loss|Identity")
_BY_LAYER = {
    "Conv": "a convolutional neural network",
    "LSTM|GRU|RNN": "a recurrent neural network",
    "Transformer|Attention": "a neural network with attention",
    "ReLU|GELU|Tanh|SiLU|ELU": "a neural network",
}


@dataclass(frozen=True)
class Summary:
    """`columns` are those of the datasets that its text names. `fixed` has the value of each fixed field, as text."""

    does: str
    columns: list[str]
    reads_other_columns: bool
    leaves: str
    fixed: dict[str, str]
    variable: list[str]
    concerns: list[Concern]

    @property
    def reads(self) -> str:
        named = f"It names {listed(self.columns, 60)}." if self.columns else "It names none of the dataset's columns."
        if self.reads_other_columns:
            return f"{named} It also takes the table as a whole, so it uses or may use every column that is offered."
        return f"{named} Any plan is able to read every column that is offered."


def summarised(source: str, columns: Collection[str], model_bytes: int) -> Summary:
    try:
        tree = syntax.parse(source)
    except syntax.UNREADABLE:
        unread = Concern(1, "The text cannot be read as Python here.")
        return Summary("It is not known what it does.", [], True, leaves(source, model_bytes), {}, [], [unread])
    texts = {one.value for one in ast.walk(tree) if isinstance(one, ast.Constant) and isinstance(one.value, str)}
    named = Spelled(dict.fromkeys(texts | {one.attr for one in ast.walk(tree) if isinstance(one, ast.Attribute)}))
    fixed, variable = _value("FIXED", source), _value("VARIABLE", source)
    return Summary(
        does=_does(source, tree),
        columns=[name for name in columns if name in named and (name in texts or name not in concerns.COMMON_METHODS)],
        reads_other_columns=any(map(_takes_every_column, _calls(tree))),
        leaves=leaves(source, model_bytes),
        fixed={str(name): plain(value, shortened) for name, value in fixed.items()} if isinstance(fixed, dict) else {},
        variable=list(map(str, variable)) if isinstance(variable, tuple | list) else [],
        concerns=_on_shown_lines(concerns.found_in(tree), source),
    )


def leaves(source: str, model_bytes: int) -> str:
    """What a round of this plan sends, or the steps of this analysis."""
    if (kinds := loading.steps(source)) is not None:
        summed, columns = ([name for name in kinds if kinds[name] == kind] for kind in (loading.SUMMED, loading.COLUMN))
        return (
            f"what these steps return, as sums over the sites: {listed(summed, len(kinds))}. The values of these steps "
            f"stay here, as columns for later statistics and models: {listed(columns, len(kinds))}. The researcher "
            "chooses each call's arguments, both numbers and text, and may call a step any number of times"
        )
    size = f"{in_bytes(model_bytes)}, by the researcher's own count" if model_bytes else "as large as the model"
    size = "a number for each column and class" if "SklearnPlan" in source and not model_bytes else size
    always = (
        f"each round's new weights ({size}), the numbers of rows and steps, and without differential privacy its loss; "
        "with the method Scaffold, a gradient of the same size too"
    )
    if "collect_aux_var" in source:
        return f"{always}; and the aux variables that the text's `collect_aux_var` returns"
    if may_use_declearn(source):
        return f"{always}; and the aux variables of its optimizer's modules, if those have any"
    return always


def _does(source: str, tree: ast.Module) -> str:
    if (steps := loading.steps(source)) is not None:
        return f"It is an analysis with the researcher's own steps: {listed(steps, 30)}. It trains no model here."
    called = list(dict.fromkeys(map(concerns.name_called, _calls(tree))))
    imported = {
        alias.asname or alias.name: one.module or ""
        for one in ast.walk(tree)
        if isinstance(one, ast.ImportFrom)
        for alias in one.names
    }
    if "SklearnPlan" in source:
        estimators = [name for name in called if imported.get(name, "").startswith("sklearn")]
        built = f" ({listed(estimators)})" if estimators else ""
        return f"It trains a linear model with scikit-learn{built}: one weight for each column and class."
    layers = [
        concerns.name_called(call)
        for call in _calls(tree)
        if isinstance(call.func, ast.Attribute) and concerns.last_name(call.func.value) == "nn"
    ] + [name for name in called if imported.get(name) == "torch.nn"]
    layers = [name for name in dict.fromkeys(layers) if name[:1].isupper() and not _NOT_LAYERS.fullmatch(name)]
    kind = next((kind for pattern, kind in _BY_LAYER.items() if re.search(pattern, " ".join(layers))), "a model")
    return f"It trains {kind} with PyTorch" + (f", from layers of these kinds: {listed(layers)}." if layers else ".")


def _on_shown_lines(found: list[Concern], source: str) -> list[Concern]:
    """Python also ends a line at a carriage return, which an owner is shown as a character."""
    ends = re.findall("\r\n|\r|\n", source)
    shown = list(itertools.accumulate((end != "\r" for end in ends), initial=1))
    return sorted({Concern(shown[min(one.line, len(shown)) - 1], one.text) for one in found})


def _calls(tree: ast.AST) -> Iterator[ast.Call]:
    return (one for one in ast.walk(tree) if isinstance(one, ast.Call))


def _takes_every_column(call: ast.Call) -> bool:
    """Without `features`, a source gives all columns but the target."""
    has_features = len(call.args) > 1 or any(keyword.arg == "features" for keyword in call.keywords)
    name = concerns.name_called(call)
    return name == "frame" or (name in ("arrays", "tensors") and not has_features)


def _value(name: str, source: str) -> object:
    try:
        return ast.literal_eval(syntax.parse_expression(loading.summary(source).get(name, "None")))
    except (*syntax.UNREADABLE, TypeError):
        return None
