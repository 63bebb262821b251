"""Secure sums against a researcher who has rewritten their client, and who may have a node on their side."""

import dataclasses
import itertools
from contextlib import closing

import numpy as np
import pytest
import torch

import fedmq
from fedmq import Experiment, PolicyError, ProtocolError, RoundError, Secure, Sync
from fedmq.broker.courier import Courier
from fedmq.broker.link import MAIN, Mailbox
from fedmq.broker.parcels import Outgoing
from fedmq.node.site import Site
from fedmq.node.state.policy import PolicyFile
from fedmq.researcher.client.collection import WaitPolicy
from fedmq.researcher.client.dispatch import Call
from fedmq.researcher.client.totals import Totals
from fedmq.shared.layout import Layout
from fedmq.shared.privacy.secure_sum import collusion, masks
from fedmq.shared.privacy.secure_sum.masks import Mask
from fedmq.shared.serde import bundle, codec
from fedmq.shared.serde.messages import (
    BUILT_IN,
    Assignment,
    Compute,
    Content,
    Frame,
    Gradients,
    Labels,
    Letter,
    Masking,
    Parcel,
    Phase,
    Reply,
    Request,
    Signed,
    Statement,
    Status,
    Ticket,
)
from fedmq.shared.trust.home import Home
from support import table, until
from support.network import Network, first_request
from support.plans import Linear, Net
from support.post import Meddler, Receiver

FIVE = {name: table(60, number) for number, name in enumerate("abcde")}


def home_of(cohort, node):
    return Home.open(cohort._federation.homes[node])


def change_policy(cohort, node, **rules):
    file = PolicyFile(home_of(cohort, node).path)
    file.write(dataclasses.replace(file.read(), **rules))


def stopped_before(stage, cohort, secure, quorum=None):
    experiment = Experiment(Linear(), cohort, batch_size=None, secure=secure, schedule=Sync(quorum, timeout=60))
    network = Network(experiment, dict.fromkeys("abcde", stage))
    pytest.raises(RoundError, experiment.run, 1)
    return network


def test_nodes_that_were_sent_different_criteria_do_not_mask_for_each_other(simulate):
    cohort = simulate(FIVE, fedmq.Policy(require_secure=True)).search()
    narrowed = cohort.where("a", ">", 0)
    mixed = fedmq.Cohort(cohort._federation, [narrowed[0], *cohort[1:]])
    with pytest.raises(ProtocolError, match="offers do not agree"):
        Experiment(Linear(), mixed, secure=True).run(1)
    with pytest.raises(ProtocolError, match="have different criteria"):
        mixed.describe("b", secure=True)
    Experiment(Linear(), narrowed, secure=True).run(1)


def test_a_coarse_scale_for_the_others_does_not_leave_one_nodes_update_in_the_total(simulate):
    network = stopped_before("train-mask-1", simulate(FIVE).search(), True)
    fine = network.asked["train-mask-1"].request.command.encoding
    coarse = dataclasses.replace(fine, exponents=(200,) * len(fine.exponents))
    trees = [network.again("train-mask-1", node, encoding=fine if node == "a" else coarse) for node in FIVE]
    weight = sum(tree["vector"]["loss weight"] for tree in trees).view(np.int32)[0]
    assert weight != round(2.0 ** (30 - fine.exponents[-1]) / len(FIVE))


def test_a_round_of_all_its_nodes_is_masked_for_no_fewer_and_never_unmasked(simulate):
    network = stopped_before("train-mask-1", simulate(FIVE).search(), True)
    offers = network.asked["train-mask-1"].request.command.statements
    with pytest.raises(ProtocolError, match="needs the offers of 5 nodes"):
        network.again("train-mask-1", "a", statements=offers[:4])
    for verb, part in (("mask", 0), ("confirm", 1), ("unmask", 1)):
        with pytest.raises(ProtocolError, match="no such stage"):
            network.again("train-mask-1", "a", f"train-{verb}-{part}", verb=verb, part=part)


def test_a_colluder_who_states_anothers_key_does_not_make_a_third_nodes_masks_cancel():
    others = dict.fromkeys("ac", masks.public_key(bytes(range(32))))
    assert Mask(masks.pairs("b", bytes(32), others, b"terms")).words(8).all()


@pytest.mark.parametrize("label", ["layout", "fixed"])
def test_a_node_does_not_train_with_other_files_than_its_request_names(simulate, tmp_path, label):
    experiment = Experiment(Net(), simulate(FIVE).search(), secure=True)
    network = Network(experiment)
    experiment.run(1, progress=False)
    first = network.asked["train"]
    bundle.save(tmp_path / "other", {"layout": {"buffers": {}, "order": ()}, "fixed": {}}[label])
    attached = [one for one in first.attached if one.parcel.label != label]
    attached.append(Outgoing(label, tmp_path / "other", shared=True))
    request = dataclasses.replace(first.request, ticket=dataclasses.replace(first.request.ticket, round=2))
    with pytest.raises(ProtocolError, match="layout or the fixed weights of this run have changed"):
        network.forward(dataclasses.replace(first, request=request, attached=attached), WaitPolicy())


@pytest.mark.parametrize("same", ["label", "id"])
def test_no_file_can_be_stored_under_anothers_fingerprint(same):
    first = Parcel("weights", bytes(16), size=1, key=bytes(32), digests=bytes(32))
    second = dataclasses.replace(Parcel("aux", b"1" * 16, size=1, key=bytes(32)), **{same: getattr(first, same)})
    status = Status(Ticket("run", 1, "train"), Phase.QUEUED)
    # Encoded messages that are joined read as one, with the parcels of both.
    joined = b"".join(codec.encode(Content(status, (parcel,))) for parcel in (first, second))
    pytest.raises(ProtocolError, codec.decode, Content, joined).match("two parcels with one label or id")


def test_a_step_does_not_take_the_arguments_of_a_waiting_one_whose_parcel_has_its_id(simulate):
    cohort = simulate({"a": FIVE["a"]}).search()
    client, home = cohort.client, home_of(cohort, "a")
    with closing(Site(home)) as site:
        site.set_paused(True)
    for value in (1, 2):
        arguments, channel = client.parcel("arguments", {"value": value}), client.new_channel()
        arguments.parcel = dataclasses.replace(arguments.parcel, id=bytes(16))
        ticket = Ticket(channel.mailbox.name, 1, "step")
        request = Request(ticket, 1, Compute("count"), BUILT_IN, {"a": Assignment("data")})
        channel.post([Call(request, ["a"], [arguments], client.scratch)])
    until(lambda: {bundle.load(path)["value"] for path in home.path.glob(f"scratch/[!.]*.{'00' * 16}.*")} == {1, 2})


def test_a_shared_tensor_cannot_be_left_to_what_an_earlier_request_set(simulate, tmp_path):
    experiment = Experiment(Linear(), simulate(FIVE).search())
    experiment._prepare(attempt := experiment._attempt())
    context = experiment._calls._with_model(attempt, 0, {})
    bundle.save(tmp_path / "fixed", experiment._run.weights(0))
    bundle.save(tmp_path / "weights", {})
    attached = [Outgoing(label, tmp_path / label, shared=True) for label in ("fixed", "weights")]
    nodes = Totals(experiment._client, experiment._run.datasets, False, dataclasses.replace(context, attached=attached))
    pytest.raises(fedmq.PlanError, nodes.answers, Gradients(0), 1 << 20).match("they lack bias, weight")


class SpareOutputs(fedmq.TorchPlan):
    def model(self):
        return torch.nn.Linear(3, 4)

    def data(self, source):
        return source.tensors("outcome", ["a", "b", "c"])

    def loss(self, model, batch):
        return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])


def test_a_node_does_not_train_on_an_earlier_requests_numbering(simulate):
    sites = {node: rows.assign(outcome=np.where(rows.y, "ill", "well")) for node, rows in FIVE.items()}
    experiment = Experiment(SpareOutputs(), simulate(sites).search(), batch_size=None)
    network = Network(experiment)
    experiment._prepare(attempt := experiment._attempt())
    call = experiment._calls.training(attempt, 1, experiment._run.datasets, None)

    def update(round, labels):
        ticket = dataclasses.replace(call.request.ticket, round=round)
        request = dataclasses.replace(
            call.request, ticket=ticket, setup=dataclasses.replace(call.request.setup, labels=labels)
        )
        try:
            answer = network.forward(dataclasses.replace(call, request=request, nodes=["a"]), WaitPolicy())["a"]
        except fedmq.FedmqError as error:
            return str(error)
        return [array.round(5).tolist() for array in answer.tree()["weights"].values()]

    expected = update(1, Labels())
    assert update(2, Labels({"outcome": ("p", "q", "ill", "well")})) != expected
    assert update(3, Labels()) == expected


def test_too_fine_a_scale_spoils_the_total_and_does_not_say_whose_values_were_larger(simulate):
    experiment = Experiment(Net(), simulate(FIVE).search(), secure=True)
    forward, answered = experiment._calls._ask, []

    def with_fine_scales(call, wait, watcher):
        if isinstance(command := call.request.command, Masking):
            fine = dataclasses.replace(command.encoding, exponents=(-40,) * len(command.encoding.exponents))
            request = dataclasses.replace(call.request, command=dataclasses.replace(command, encoding=fine))
            call = dataclasses.replace(call, request=request)
        answered.append(forward(call, wait, watcher))
        return answered[-1]

    experiment._calls._ask = with_fine_scales
    pytest.raises(ProtocolError, experiment.run, 1).match("do not add up")
    assert [list(answers) for answers in answered] == [list(FIVE)] * 2


def test_a_layout_cannot_give_each_value_a_scale_of_its_own():
    pytest.raises(ProtocolError, Layout, {"buffer": [("weight", (1,))] * 3}).match("a tensor twice")


def test_the_others_uphold_the_minimum_of_the_strictest_node(simulate):
    cohort = simulate(FIVE).search()
    change_policy(cohort, "a", min_secure_nodes=5)
    network = stopped_before("train-confirm-1", cohort, Secure(4))
    receipts = network.asked["train-confirm-1"].request.command.statements
    for node in "abcd":
        with pytest.raises(PolicyError, match="Only 4 nodes are left.*min_secure_nodes of 5"):
            network.again("train-confirm-1", node, statements=receipts[:4])


def test_one_colluder_who_signs_two_sets_of_survivors_unmasks_nobody(simulate):
    cohort = simulate(FIVE).search()
    network = stopped_before("train-confirm-1", cohort, True, quorum=4)
    receipts = network.asked["train-confirm-1"].request.command.statements
    sealed = network.asked["train-unmask-0"].request.command.shares
    told = {"a": receipts, "b": receipts, "c": receipts[1:], "d": receipts[1:]}
    signed = {
        node: Signed(*network.again("train-confirm-1", node, statements=told[node])["statement"]) for node in told
    }
    colluder = home_of(cohort, "e").membership()
    for honest in ("ab", "cd"):
        stated = codec.decode(Statement, signed[honest[0]].body)
        statements = (*(signed[node] for node in honest), masks.state(colluder, stated.context, stated.content))
        with pytest.raises(ProtocolError, match="needs the confirmations of 4 nodes"):
            network.again(
                "train-confirm-1", honest[1], "train-unmask-1", verb="unmask", statements=statements, shares=sealed
            )


@pytest.mark.parametrize("nodes", range(2, 9))
def test_the_stated_bound_is_that_of_an_exhaustive_search(nodes):
    def exposed(threshold, colluders):
        honest = nodes - colluders
        two_sets = any(min(first, honest - first) + colluders >= threshold for first in range(honest + 1))
        return two_sets or honest == 1

    for threshold, colluders in itertools.product(range(nodes // 2 + 1, nodes + 1), range(nodes)):
        assert exposed(threshold, colluders) == (colluders >= min(2 * threshold - nodes, nodes - 1))
    for colluders in range(nodes - 1):
        safe = [threshold for threshold in range(1, nodes + 1) if not exposed(threshold, colluders)]
        assert collusion.least_threshold(nodes, colluders) == safe[0]


def test_a_threshold_below_what_an_owner_asks_is_refused_with_one_that_works(simulate, tmp_path):
    cohort = simulate(FIVE).search()
    with pytest.raises(PolicyError, match=r"Pass secure=fedmq.Secure\(4\)"):
        Experiment(Linear(), cohort, secure=Secure(3)).run(1)
    change_policy(cohort, "e", secure_colluders=3)
    with pytest.raises(PolicyError, match=r"Pass secure=fedmq.Secure\(5\)"):
        Experiment(Linear(), cohort, tmp_path, secure=Secure(4)).run(1)
    Experiment(Linear(), cohort, tmp_path, secure=Secure(5)).run(1)
    with pytest.raises(PolicyError, match="takes at least 5 nodes"):
        Experiment(Linear(), cohort.without("a"), secure=Secure(4)).run(1)


@pytest.mark.parametrize(("owners", "restarts"), [("a", 1), ("abcde", 0)])
def test_a_run_goes_on_with_a_higher_threshold_once_owners_ask_for_it(simulate, tmp_path, owners, restarts):
    cohort = simulate(FIVE, fedmq.Policy(secure_colluders=0)).search()
    (first := Experiment(Linear(), cohort, tmp_path, secure=Secure(3))).run(1)
    for node in owners:
        change_policy(cohort, node, secure_colluders=1)
    pytest.raises(PolicyError, first.run, 2)
    (second := Experiment(Linear(), cohort, tmp_path, secure=Secure(4))).run(2)
    assert len(second.history) == 2 and len(second._run.manifest.restarts) == restarts


class Wide(Linear):
    """Its weights travel in chunks."""

    def model(self):
        return torch.nn.Linear(3, 20_000).double()


def test_of_two_transfers_under_one_ticket_only_one_is_answered(open_lab, tmp_path):
    lab = open_lab(approval=False)
    request = first_request(Experiment(Wide(), lab.cohort()))
    held, receivers, couriers, parcels = [[], []], [], [], []
    for number in range(2):
        weights = {"weight": np.full((20_000, 3), float(number)), "bias": np.zeros(20_000)}
        bundle.save(path := tmp_path / f"weights-{number}", weights)

        def hold_chunks(post, number=number):
            if isinstance(codec.decode(Frame, post.body).body, Letter):
                return [post]
            held[number].append(post)
            return []

        receivers.append(Receiver(tmp_path))
        link = Meddler(lab.broker.link("ann"), hold_chunks)
        couriers.append(Courier(link, lab.homes["ann"].membership(), Mailbox(f"client-{number}", 60), receivers[-1]))
        couriers[-1].open()
        parcels.append([Outgoing("weights", path, shared=True)])
        couriers[-1].send(["lyon"], MAIN, request, parcels[-1])
        until(lambda number=number: held[number])
    requests = len(lab.events("lyon", "request"))
    for post in held[0]:
        lab.broker.link("ann").publish(post)
    until(lambda: isinstance(receivers[0].next()[0].message, Reply))
    for post in held[1]:
        lab.broker.link("ann").publish(post)
    couriers[1].send(["lyon"], MAIN, request, parcels[1])
    reply = until(lambda: isinstance(message := receivers[1].next()[0].message, Reply) and message)
    for courier in couriers:
        courier.close()
    assert "asked for before, with other content" in reply.result.message
    assert len(lab.events("lyon", "request")) == requests + 1
