"""A hospital gets a model, and scores its own patients with it."""

import dataclasses
import re
import shlex
import shutil
import socket
from contextlib import closing

import nibabel
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

import fedmq
from fedmq import ConfigError, DataError, PlanError, PolicyError
from fedmq.node.site import Site
from support import FEATURES, hospitals, until
from support.commands import offer
from support.exports import loaded
from support.plans import Linear
from support.ward import INPUTS, ByHand, Mlp, Sgd, patients, preprocessor, wards


def trained(plan, cohort, rounds=2, **settings):
    experiment = fedmq.Experiment(plan, cohort, **settings)
    experiment.run(rounds, progress=False)
    return experiment


def scored(lab, node, name, path, *flags):
    out = lab.folder / "scores.csv"
    out.unlink(missing_ok=True)
    lab.owner(node, "model", "predict", name, path, "--out", out, *flags)
    return pd.read_csv(out, dtype={"patient": str, "mrn": str}, keep_default_na=False)


def written(lab, frame, **options):
    frame.to_csv(lab.folder / "new.csv", index=False, **options)
    return lab.folder / "new.csv"


@pytest.fixture
def lab(open_lab):
    return open_lab(nodes=("lyon", "nice"), approval=False)


@pytest.fixture
def ward(lab):
    """Nice has other names for two columns, and hides its record numbers."""
    lyon, nice = wards().values()
    offer(lab.homes["lyon"].path, written(lab, lyon).rename(lab.folder / "a.csv"), "ward", "--id", "patient")
    nice = written(lab, nice.rename(columns={"patient": "mrn", "sodium": "na"})).rename(lab.folder / "b.csv")
    offer(lab.homes["nice"].path, nice, "ward", "--id", "mrn", "--hide", "mrn", "--rename", "na=sodium")
    return lab.connect().search("ward")


@pytest.mark.parametrize("plan", [Mlp(), Sgd()], ids=["torch", "sklearn"])
def test_an_owner_scores_new_patients_in_their_own_columns_and_nothing_is_sent(lab, ward, plan):
    experiment = trained(plan, ward, preprocess=preprocessor())
    assert experiment.deliver("risk", intended_use="For adults.") == {"lyon": "delivered", "nice": "delivered"}
    lab.stop("nice")
    lab.owner("nice", "dataset", "remove", "ward")
    new = patients(25, 0).sample(frac=1, random_state=0).drop(columns="outcome").assign(surname="Unread")
    new = new.assign(outcome="pending", seen="01/02/2024", troponin=["<5", *range(24)])
    new.iloc[0, 0] = "=SUM(A1)"
    path = written(lab, new.rename(columns={"patient": "mrn", "sodium": "na"}), sep=";", decimal=",")
    scores = scored(lab, "nice", "risk", path)
    assert list(scores) == ["mrn", "prediction", "probability_alive", "probability_died"]
    assert list(scores.mrn) == ["'=SUM(A1)", *new.patient[1:]] and scores.mrn[1].startswith("0")
    x = experiment.preprocess.transform(new[INPUTS]).to_numpy()
    if plan.framework == "torch":
        expected = experiment.model()(torch.tensor(x, dtype=torch.float32)).softmax(1).detach()
    else:
        expected = experiment.model().predict_proba(x)
    np.testing.assert_allclose(scores.iloc[:, 2:], expected, atol=1e-6)

    assert "For adults." in lab.owner("nice", "model", "show", "risk")
    assert "--rename na=sodium" in lab.owner("nice", "model", "export", "risk", lab.folder / "export")
    np.testing.assert_allclose(loaded(lab.folder / "export").predict(new).iloc[:, 1:], expected, atol=1e-6)
    events = [entry["event"] for entry in lab.listing("nice", "audit", "show")]
    assert events[events.index("model delivered") + 1 :] == ["dataset removed", "prediction", "model exported"]
    assert lab.events("nice", "prediction")[0]["rows"] == 25


def test_a_bad_file_is_named_and_no_scores_are_written(lab, ward):
    trained(Sgd(), ward, preprocess=preprocessor()).deliver("risk")
    new = patients(12, 0)
    (lab.folder / "broken.xlsx").write_bytes(b"PK\x03\x04 and no more")
    for make, message in (
        (lambda: written(lab, new.drop(columns="age")), "needs the column 'age'"),
        (lambda: written(lab, new.assign(arm=["drug", "surgery"] * 6)), "In row 2, 'arm' is 'surgery'"),
        (lambda: written(lab, new[:0]), "no rows"),
        (lambda: lab.folder / "broken.xlsx", "broken.xlsx"),
        (lambda: lab.folder / "absent.csv", "absent.csv"),
    ):
        with pytest.raises(DataError, match=message):
            scored(lab, "lyon", "risk", make())
        assert not list(lab.folder.glob("*scores*"))
    assert len(failed := lab.events("lyon", "prediction failed")) == 5 and "surgery" not in str(failed)
    with pytest.raises(ConfigError, match="is the file of the patients"):
        lab.owner("lyon", "model", "predict", "risk", written(lab, new), "--out", lab.folder / "new.csv")
    assert list(scored(lab, "lyon", "risk", written(lab, new[INPUTS][:1])).row) == [1]


def test_labels_and_gaps_are_read_as_the_nodes_dataset_was(lab, ward):
    trained(ByHand(), ward, 1).deliver("frame")
    with pytest.raises(DataError, match="In row 2, 'arm' is 'sham', which the model does not know"):
        scored(lab, "lyon", "frame", written(lab, patients(4, 0).assign(arm=["both", "sham"] * 2)))
    filling = fedmq.Preprocessor(one_hot=["arm"], impute={"arm": "drug", "sodium": 140})
    trained(Sgd(), ward, 1, preprocess=filling).deliver("filled")
    new = pd.DataFrame({"age": 60, "sodium": 140.5, "arm": ["drug", "NA", "placebo", "both"]})
    first, second, *_ = scored(lab, "lyon", "filled", written(lab, new)).probability_died
    assert first == second


def test_a_researcher_whom_the_owner_has_opened_nothing_always_needs_an_approval(lab):
    experiment = trained(Linear(), lab.cohort().only("lyon"), 1)
    lab.owner("nice", "dataset", "remove", "data")
    assert experiment.deliver("model", to=["lyon", "nice"]) == {"lyon": "delivered", "nice": "pending"}


class Personal(Linear):
    local_parameters = ["bias"]

    def loss(self, model, batch):
        return nn.functional.mse_loss(model(batch[0])[:, 0], batch[1])


def test_each_node_scores_with_its_own_local_layers_of_that_round(lab):
    experiment = trained(Personal(), cohort := lab.cohort(), 3, keep_every=2)
    experiment.deliver("mine", round=2)
    measured = experiment.evaluate("mse", on=cohort, round=2).by_node
    for node in ("lyon", "nice"):
        shutil.rmtree(lab.homes[node].path / "runs")
        table = hospitals()[node]
        predicted = scored(lab, node, "mine", written(lab, table[FEATURES])).prediction
        assert ((predicted - table.value) ** 2).mean() == pytest.approx(measured[node]["mse"])
    assert "Protect it" in lab.owner("nice", "model", "export", "mine", lab.folder / "export")
    np.testing.assert_allclose(loaded(lab.folder / "export").predict(table).prediction, predicted)
    with pytest.raises(PolicyError, match="does not have its local layers"):
        experiment.deliver("again", round=2, to="nice")


def test_a_node_that_did_not_train_approves_the_plan_first_and_only_for_scoring(open_lab):
    lab = open_lab(nodes=("lyon", "nice"))
    cohort, new = lab.cohort(), lab.folder / "nice.csv"
    training = lab.background(trained, Linear(), cohort.only("lyon"))
    lab.owner("lyon", "plan", "approve", plan := lab.pending())
    deliveries = training.result().deliver("model", to=["lyon", "nice"])
    assert deliveries == {"lyon": "delivered", "nice": "pending"} and f"plan approve {plan[:12]}" in str(deliveries)
    for command in (["predict", "model", new, "--out", lab.folder / "s.csv"], ["export", "model", lab.folder / "e"]):
        with pytest.raises(PolicyError, match=f"fedmq node plan approve {plan[:12]}"):
            lab.owner("nice", "model", *command)
    assert "class Linear" in lab.owner("nice", "plan", "show", plan)
    cohort.only("nice").submit(Linear())
    lab.owner("nice", *shlex.split(re.search("`fedmq node (plan approve .*?)`", str(deliveries))[1]))
    assert scored(lab, "nice", "model", new).equals(scored(lab, "lyon", "model", new))
    assert cohort.only("nice").submit(Linear())["nice"].status == "pending"

    for node in ("lyon", "nice"):
        lab.owner(node, "plan", "revoke", plan)
        with pytest.raises(PolicyError, match="plan approve"):
            scored(lab, node, "model", new)
    with pytest.raises(PolicyError, match="nice: Its owner has revoked the plan"):
        training.result().deliver("second", to="nice")


class Large(Linear):
    def model(self):
        model = super().model()
        model.register_buffer("ballast", torch.zeros(600_000))
        return model


def test_a_node_that_is_offline_gets_the_model_after_the_researcher_has_gone(lab):
    with lab.federation() as federation:
        experiment = trained(Large(), federation.search("data"), 1)
        lab.stop("nice")
        assert experiment.deliver("first", timeout=0.2)["nice"] == "offline"
        experiment.deliver("second", to="nice", timeout=0.2)
    lab.start("nice")
    until(lambda: len(lab.listing("nice", "model", "list")) == 2)
    assert len(scored(lab, "nice", "first", lab.folder / "nice.csv")) == 100


def test_a_model_stays_under_its_name_and_its_quota_until_the_owner_removes_it(lab):
    lab.set_rules("nice", max_models_mib=4)
    experiment, sent = trained(Large(), lab.cohort(), 1), []
    lab.meddle = lambda sender, post: sent.append(post) or [post] if sender == "ann" else [post]
    for use in ("First words.", "First words.", "Other words."):
        assert experiment.deliver("model", intended_use=use)["nice"] == "delivered"
    assert [len(lab.events("nice", f"model {what}")) for what in ("delivered", "card replaced")] == [1, 1]
    assert "Other words." in lab.listing("nice", "model", "show", "model")["card"]
    replay = list(sent)
    with pytest.raises(PolicyError, match=r"nice refused the model. The others: lyon \(delivered\).\n.*max_models_mib"):
        experiment.deliver("second")
    experiment.run(2, progress=False)
    with pytest.raises(PolicyError, match="another model named 'model'"):
        experiment.deliver("model")

    lab.owner("nice", "model", "remove", "model")
    assert not list((lab.homes["nice"].path / "models").iterdir())
    lab.stop("nice")
    for post in replay:
        lab.broker.link("ann").publish(dataclasses.replace(post, to=("nice",)))
    lab.start("nice")
    until(lambda: sum("has removed" in entry["reason"] for entry in lab.events("nice", "refusal")) >= 3)
    assert lab.listing("nice", "model", "list") == []
    assert experiment.deliver("model", to="nice") == {"nice": "delivered"}


class Curious(Linear):
    secret: str = ""

    def predict(self, model, batch):
        reached = 0
        for attempt in (lambda: open(self.secret, "rb").close(), lambda: socket.socket().close()):
            try:
                attempt()
                reached += 1
            except PermissionError:
                pass
        return model(batch[0]) * 0 + reached, batch[1]


def test_the_plan_is_confined_while_it_scores(lab):
    trained(Curious(secret=str(lab.folder / "lyon.csv")), lab.cohort(), 1).deliver("model")
    assert set(scored(lab, "lyon", "model", lab.folder / "lyon.csv").score) == {0}
    lab.set_rules("lyon", confine=False)
    assert set(scored(lab, "lyon", "model", lab.folder / "lyon.csv").score) == {2}


class Failing(Linear):
    def predict(self, model, batch):
        raise RuntimeError("no good")


def test_the_owner_sees_all_of_a_plans_error_and_is_told_of_a_damaged_model(lab):
    trained(Failing(), lab.cohort(), 1).deliver("model")
    with pytest.raises(PlanError, match="RuntimeError: no good"):
        scored(lab, "lyon", "model", lab.folder / "lyon.csv")
    with closing(Site(lab.homes["lyon"])) as site:
        site.models.file(site.models.get("model"), "weights").write_bytes(b"")
    with pytest.raises(fedmq.ProtocolError, match="is damaged.*have ann deliver it again"):
        scored(lab, "lyon", "model", lab.folder / "lyon.csv")


class Pictures(fedmq.TorchPlan):
    lr: float = 0.3

    def model(self):
        return nn.Sequential(nn.Flatten(), nn.Linear(3 * 4 * 4, 2))

    def data(self, source):
        return source.images(lambda image: image - 0.5)

    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])


def test_a_folder_of_images_needs_no_classes(lab):
    for number in range(24):
        (folder := lab.folder / "pictures" / ("dark", "light")[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4), (20 + number + 200 * (number % 2),) * 3).save(folder / f"{number}.png")
    offer(lab.homes["lyon"].path, lab.folder / "pictures", "pictures")
    experiment = trained(Pictures(), lab.connect().search("pictures"))
    experiment.deliver("model")
    (new := lab.folder / "new" / "more").mkdir(parents=True)
    names = {"a.png": 250, "b.png": 5, "more/c.jpg": 240}
    for name, grey in names.items():
        Image.new("L", (4, 4), grey).save(new.parent / name)
    scores = scored(lab, "lyon", "model", new.parent)
    assert list(scores.image) == list(names) and list(scores.prediction) == ["light", "dark", "light"]
    experiment.export(lab.folder / "export")
    own = loaded(lab.folder / "export").predict(pd.DataFrame({"image": [new.parent / name for name in names]}))
    np.testing.assert_allclose(own.probability_light, scores.probability_light, atol=1e-6)
    Image.new("L", (6, 4)).save(new / "wide.png")
    with pytest.raises(PlanError, match="trained on images of 4 × 4, and not all of these are"):
        scored(lab, "lyon", "model", new.parent)
    (new / "cut.png").write_bytes((new.parent / "a.png").read_bytes()[:30])
    with pytest.raises(DataError, match="cut.png is cut short"):
        scored(lab, "lyon", "model", new.parent)


class LeftAndRight(fedmq.TorchPlan):
    def model(self):
        return nn.Linear(4, 1)

    def data(self, source):
        frame = source.frame()
        profiles = np.array([nibabel.load(path).get_fdata().mean((1, 2)) for path in frame.T1], np.float32)
        return torch.utils.data.TensorDataset(torch.tensor(profiles), torch.tensor(frame.ill.to_numpy("float32")))

    def loss(self, model, batch):
        return nn.functional.binary_cross_entropy_with_logits(model(batch[0])[:, 0], batch[1])


def test_scans_are_turned_to_the_models_orientation(lab):
    volumes = np.random.default_rng(0).normal(size=(12, 4, 4, 4)) + np.arange(4)[:, None, None]
    for name, flip in (("scans", 1), ("mirrored", -1)):
        for number, volume in enumerate(volumes):
            (folder := lab.folder / name / f"sub-{number:02}").mkdir(parents=True)
            nibabel.save(nibabel.Nifti1Image(volume[::flip], np.diag([flip, 1.0, 1, 1])), folder / "T1.nii")
    participants = pd.DataFrame({"subject": [f"sub-{number:02}" for number in range(12)], "ill": [0, 1] * 6})
    participants.to_csv(lab.folder / "scans" / "participants.csv", index=False)
    offer(lab.homes["lyon"].path, lab.folder / "scans", "scans")
    experiment = trained(LeftAndRight(), lab.connect().search("scans"), 1)
    experiment.deliver("model")
    scores = scored(lab, "lyon", "model", lab.folder / "mirrored")
    expected = experiment.model()(torch.tensor(volumes.mean((2, 3)), dtype=torch.float32)).sigmoid().detach()
    assert list(scores.subject) == list(participants.subject)
    np.testing.assert_allclose(scores.probability_1, expected[:, 0], atol=1e-6)
    experiment.export(lab.folder / "export")
    with pytest.raises(Exception, match="in the orientation LAS, and the model takes RAS"):
        loaded(lab.folder / "export").predict(pd.DataFrame({"T1": [lab.folder / "mirrored" / "sub-00" / "T1.nii"]}))


def test_the_researcher_sees_every_node_and_dataset_as_a_table(open_lab):
    lab = open_lab(nodes=("lyon", "nice"))
    offer(lab.homes["lyon"].path, lab.folder / "nice.csv", "more", "--tag", "heart", allow="stats")
    federation = lab.connect()
    with pytest.raises(DataError, match=r"data, more all bear.*federation\.datasets\(\)"):
        federation.search()
    columns, uses = list(hospitals()["lyon"]), ["train", "evaluate", "stats"]
    assert federation.datasets().to_dict("records") == [
        {"node": "lyon", "name": "data", "tags": [], "rows": 60, "columns": columns, "uses": uses},
        {"node": "lyon", "name": "more", "tags": ["heart"], "rows": 100, "columns": columns, "uses": ["stats"]},
        {"node": "nice", "name": "data", "tags": [], "rows": 100, "columns": columns, "uses": uses},
    ]
    lab.stop("nice")
    with pytest.warns(UserWarning, match="No answer from nice"):
        assert list(federation.datasets(timeout=1).name.fillna("")) == ["data", "more", ""]
    nodes = federation.nodes(timeout=1)
    assert [line.split()[:2] for line in str(nodes).splitlines()[1:]] == [["lyon", "online"], ["nice", "offline"]]
    assert "<table" in nodes._repr_html_()
