"""Private inference: a linear model and the patients' values meet only as secret shares, on two nodes.

    python examples/shares.py

Neither node learns the weights, the inputs or the scores. A third supplies the randomness for the products.
"""

import torch
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import scale

import fedmq

x, y = load_breast_cancer(return_X_y=True)
x, unseen, y, truth = train_test_split(scale(x), y, random_state=0)
fitted = LogisticRegression().fit(x, y)

with fedmq.simulate(["lyon", "nice", "oslo"]) as federation:
    lyon, nice, oslo = (federation[name] for name in ("lyon", "nice", "oslo"))
    inputs, weight, bias = (
        fedmq.share(torch.tensor(values), lyon, nice, provider=oslo)
        for values in (unseen, fitted.coef_, fitted.intercept_)
    )
    print("Three weights, as lyon sees them:", weight.child.child.get()[0][0, :3].tolist())
    scores = torch.nn.functional.linear(inputs, weight, bias).get()[:, 0].numpy()

print(f"Largest difference from the plain scores: {abs(scores - fitted.decision_function(unseen)).max():.5f}")
print(f"Accuracy: {((scores > 0) == truth).mean():.3f}")
