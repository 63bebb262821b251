"""One interface to models and optimizers, for both frameworks and both sides. `fedmq.optim` is its public face.

declearn takes seconds to import, so only `pipeline`, `plugins` and `server` do, and nothing loads those until a
plan or an experiment uses an `Optimizer`.
"""
