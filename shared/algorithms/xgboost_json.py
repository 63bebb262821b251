"""Boosted trees in the JSON format of XGBoost's models."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedmq.shared.algorithms import forest
from fedmq.shared.algorithms.boost import Boosted, Grown
from fedmq.shared.algorithms.forest import MISSING, Feature
from fedmq.shared.algorithms.tree_options import OBJECTIVES

_NO_NODE, _NO_PARENT, _INT64 = -1, 2**31 - 1, 15
_NO_MARGIN = {"binomial": "0.5", "poisson": "1"}  # The first trees hold the intercept.
_ABOVE_ALL = float(np.finfo(np.float32).max)


def document(boosted: Boosted) -> dict[str, Any]:
    model = boosted.forest
    classes, trees, features = len(model.classes) if model.outputs > 1 else 0, len(boosted.grown), model.features
    parameters = {
        "multinomial": {"softmax_multiclass_param": {"num_class": str(classes)}},
        "poisson": {"poisson_regression_param": {"max_delta_step": "0.7"}},
    }.get(model.family, {"reg_loss_param": {"scale_pos_weight": "1"}})
    booster = {
        "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(trees)},
        "iteration_indptr": list(range(0, trees + 1, model.outputs)),
        "tree_info": [number % model.outputs for number in range(trees)],
        "trees": [_tree(number, grown, features) for number, grown in enumerate(boosted.grown)],
    }
    learner = {
        "attributes": {},
        "feature_names": model.columns,
        "feature_types": ["float" if feature.labels is None else "c" for feature in features],
        "gradient_booster": {"name": "gbtree", "model": booster | _labels(features)},
        "learner_model_param": {
            "base_score": _NO_MARGIN.get(model.family, "0"),
            "boost_from_average": "0",
            "num_class": str(classes),
            "num_feature": str(len(features)),
            "num_target": "1",
        },
        "objective": {"name": OBJECTIVES[model.family][1], **parameters},
    }
    return {"learner": learner, "version": [3, 1, 0]}


def _tree(number: int, grown: Grown, features: Sequence[Feature]) -> dict[str, Any]:
    size = len(grown.values)
    nodes: dict[str, list[Any]] = {
        "base_weights": grown.values,
        "sum_hessian": grown.covers,
        "split_conditions": list(grown.values),  # A leaf has its value there.
        "loss_changes": [0.0] * size,
        "parents": [_NO_PARENT] * size,
        **{key: [_NO_NODE] * size for key in ("left_children", "right_children")},
        **{key: [0] * size for key in ("split_indices", "split_type", "default_left")},
    }
    labels_to_the_right = {}
    for split, ((node, at, bits), gain) in enumerate(zip(grown.splits, grown.gains, strict=True)):
        feature, goes_right, (left, right) = features[at], forest.from_bits(bits), forest.children(split)
        to_the_right = np.flatnonzero(goes_right[1 + MISSING : feature.size]).tolist()
        nodes["left_children"][node], nodes["right_children"][node] = left, right
        nodes["parents"][left] = nodes["parents"][right] = node
        nodes["split_indices"][node], nodes["loss_changes"][node] = at, gain
        nodes["default_left"][node] = int(not goes_right[MISSING])
        if feature.labels is None:
            nodes["split_conditions"][node] = feature.cuts[to_the_right[0] - 1] if to_the_right else _ABOVE_ALL
        else:  # The set may not be empty, so it then has a label that does not exist.
            nodes["split_type"][node], labels_to_the_right[node] = 1, to_the_right or [len(feature.labels)]
    sets = dict(sorted(labels_to_the_right.items()))
    sizes = list(map(len, sets.values()))
    return {
        "id": number,
        **nodes,
        "categories": [label for labels in sets.values() for label in labels],
        "categories_nodes": list(sets),
        "categories_segments": [0, *itertools.accumulate(sizes)][:-1],
        "categories_sizes": sizes,
        "tree_param": {
            "num_deleted": "0",
            "num_feature": str(len(features)),
            "num_nodes": str(size),
            "size_leaf_vector": "1",
        },
    }


def _labels(features: Sequence[Feature]) -> dict[str, Any]:
    """By these, XGBoost finds a pandas category whatever its code. It cannot for fractions or text beyond ASCII."""
    every = [label for feature in features for label in feature.labels or ()]
    if not every or not all(label.isascii() if isinstance(label, str) else label % 1 == 0 for label in every):
        return {}
    encodings: list[dict[str, object]] = []
    for labels in (feature.labels or () for feature in features):
        if labels and not isinstance(labels[0], str):
            encodings.append({"type": _INT64, "values": list(map(int, labels))})
        else:
            texts = [str(label).encode() for label in labels]
            offsets = [0, *itertools.accumulate(map(len, texts))] if texts else []
            encodings.append({"offsets": offsets, "values": list(b"".join(texts))})
    sizes = [len(feature.labels or ()) for feature in features]
    order = [place for size in sizes for place in range(size)]  # The labels are sorted.
    return {"cats": {"enc": encodings, "feature_segments": [0, *itertools.accumulate(sizes)], "sorted_idx": order}}
