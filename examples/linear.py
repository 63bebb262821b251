"""A scikit-learn classifier with text labels, on three sites that each lack one class. Scaffold corrects their drift.

The data is scikit-learn's copy of the UCI Wine set (Forina et al.).
"""

from sklearn.datasets import load_wine
from sklearn.linear_model import SGDClassifier

import fedmq


class Cultivar(fedmq.SklearnPlan):
    rate: float = 0.05

    def model(self):
        return SGDClassifier(loss="log_loss", learning_rate="constant", eta0=self.rate)

    def data(self, source):
        return source.arrays(target="cultivar")


measurements, numbers = load_wine(return_X_y=True, as_frame=True)
wines = ((measurements - measurements.mean()) / measurements.std()).assign(cultivar=numbers.map("cultivar {}".format))
home = (numbers + 1 + numbers.index % 2) % 3  # Site n gets no wine of cultivar n.

with fedmq.simulate({f"site{number}": wines[home == number] for number in range(3)}) as federation:
    experiment = fedmq.Experiment(
        Cultivar(), federation.search("data"), batch_size=8, scaffold=True, holdout=0.3, keep_best="loss"
    )
    experiment.run(rounds=15)
    print("The plain estimator that comes out knows", *experiment.model("best").classes_, sep="\n  ")
    print(experiment.evaluate("accuracy", round="best"))
