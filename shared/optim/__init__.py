"""One interface to models and optimizers, for both frameworks and both sides. `fedmq.optim` is its public face.

declearn takes seconds to import, so nothing loads a module that needs it until a plan or an experiment
uses an `Optimizer`.
"""
