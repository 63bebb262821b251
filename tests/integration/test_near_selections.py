"""Two secure totals must not differ by a few patients, and selections that differ by more must pass."""

import dataclasses

import numpy as np
import pandas as pd
import pytest

import fedmq
from fedmq import PolicyError
from fedmq.researcher.client.totals import Totals
from fedmq.shared import seeds
from fedmq.shared.algorithms.describe import Moments
from fedmq.shared.privacy import nearness
from fedmq.shared.serde.messages import BUILT_IN, Side
from support import table

AGES = {"a": np.delete(np.arange(61), 30), "b": np.arange(60), "c": np.delete(np.arange(61), 30)}
SITES = {node: table(60, seed).assign(age=ages) for seed, (node, ages) in enumerate(AGES.items())}  # One is 30, at b.
STEP = Moments(["a"], np.zeros(1))


class AskingOnlyB(Totals):
    """A changed client, which would keep b's masked answer and ask the others later."""

    def _all_answers(self, channel, call):
        answers = super()._all_answers(channel, dataclasses.replace(call, nodes=["b"]) if call.attached else call)
        if call.attached:
            raise InterruptedError
        return answers


def size(cohort):
    return cohort.summing(secure=True).sum(STEP)["sizes"][0, 0]


def test_nodes_that_were_not_asked_about_a_selection_do_not_clear_one_that_is_near_it(simulate):
    cohort = simulate(SITES, fedmq.Policy(require_secure=True)).search()
    nodes = cohort.where("age >= 30").summing(secure=True)
    nodes.__class__ = AskingOnlyB
    pytest.raises(InterruptedError, nodes.sum, STEP)
    pytest.raises(PolicyError, size, cohort.where("age > 30")).match("differ by fewer patients")


def test_nor_do_they_with_another_selection_in_its_slot():
    [near] = nearness.slots({b"earlier": 1}, least=5)
    others = (slot for number in range(10_000) for slot in nearness.slots({b"%d" % number: 50}, least=5))
    [same], other = nearness.slots({b"earlier": 50}, 5), next(one for one in others if one.number == near.number)
    for far, passes in ((same, True), (other, False)):
        total = nearness.as_counts([near], b"secret") + 199 * nearness.as_counts([far], b"secret")
        assert nearness.is_far(total, 5).all() == passes


def test_selections_that_are_near_only_at_a_small_site_pass_every_time(simulate):
    sites = SITES | {"d": table(3, 9).assign(age=[10, 30, 50])}
    cohort, pooled = simulate(sites).search(), pd.concat(sites.values())
    for criterion in 2 * ["age < 20", "age >= 20", "age < 40"]:
        assert size(cohort.where(criterion)) == len(pooled.query(criterion))


def test_one_that_has_passed_passes_again_after_a_study_has_asked_about_a_near_one(simulate, tmp_path):
    cohort = simulate(SITES).search()
    assert size(cohort.where("age >= 30")) == 90
    assert size(cohort.study(tmp_path / "study", title="Older").where("age > 30")) == 89
    assert size(cohort.where("age >= 30")) == 90


def test_a_group_cannot_set_apart_fewer_patients_than_where_can(simulate):
    keys = {label: seeds.derive("group", label) / 2**63 for label in "xy"}
    rare, common = sorted(keys, key=keys.get)
    cohort = simulate({"a": table(100, 0).assign(flag=[rare] * 6 + [common] * 94)}).search()
    setup = dataclasses.replace(BUILT_IN, holdout=sum(keys.values()) / 2, group="flag")
    nodes = cohort.summing(secure=False)._with(side=Side.TRAINING, setup=setup)
    pytest.raises(PolicyError, nodes.sum, STEP).match("other side of the holdout .* min_rows")
