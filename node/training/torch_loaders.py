"""A pass over a `TorchPlan`'s own `loader`, with the rows of each batch."""

import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Sized
from contextlib import closing
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, Subset, get_worker_info

from fedmq.node.training import randomness
from fedmq.node.training.batches import Batch, Pass
from fedmq.node.training.torch_datasets import MapStyle
from fedmq.node.training.torch_fetches import Fetches
from fedmq.shared.errors import PlanError
from fedmq.shared.plans import torch_weights
from fedmq.shared.plans.torch_plan import TorchPlan


class Watched(Dataset[object]):
    """A dataset that notes which rows are fetched, so that the node can count those behind a loss and an update."""

    _dataset: MapStyle
    _process: int
    fetches: Fetches

    def __init__(self, dataset: MapStyle) -> None:
        vars(self).update(_dataset=dataset, fetches=Fetches(), _process=os.getpid())

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> object:
        indices = np.asarray(range(len(self))[index] if isinstance(index, slice) else index)
        self._seed_a_new_worker()
        item = self._dataset[index]
        self.fetches.note(indices.ravel().tolist(), as_batch=indices.ndim > 0)
        return item

    def __getitems__(self, indices: list[int]) -> list[object]:
        self._seed_a_new_worker()
        self.fetches.note(indices, as_batch=True)
        return [self._dataset[index] for index in indices]

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._dataset, name, value)

    def close(self) -> None:
        self.fetches.close()

    def _seed_a_new_worker(self) -> None:
        """torch seeds a worker's global generators. The dataset's own would repeat in every worker and every pass."""
        if self._process != os.getpid() and (worker := get_worker_info()):
            vars(self)["_process"] = os.getpid()
            randomness.seed(worker.seed)
            randomness.reseed([*itertools.chain(*randomness.reachable([self._dataset]))], worker.seed)


def for_training(plan: TorchPlan, dataset: MapStyle, batch_size: int, seed: int, skip: int) -> Pass:
    with closing(Watched(dataset)) as watched:
        # Samplers draw their order with the first batch. With a seed of its own, a pass can be taken up again.
        with torch_weights.seeded(seed), randomness.seeded(seed):
            rest = _counted(plan.loader(watched, batch_size, True), watched, batch_size)
            head = list(itertools.islice(rest, skip, skip + 1))
        yield from itertools.chain(head, rest)


def for_measuring(plan: TorchPlan, dataset: MapStyle, batch_size: int) -> Pass:
    """Every row comes once, also those that the loader drops for making a short batch."""
    times, unknown = np.zeros(len(dataset), np.int64), 0

    def through(loaded: MapStyle, size: int) -> Iterator[Batch]:
        nonlocal unknown
        loader = plan.loader(loaded, size, False)  # type: ignore[arg-type]
        if isinstance(sampler := getattr(loader, "batch_sampler", None), BatchSampler):
            sampler.drop_last = False
        for batch in _counted(loader, watched, size):
            if batch.indices is None:
                unknown += batch.rows
            else:
                np.add.at(times, batch.indices, 1)
            yield batch

    with closing(Watched(dataset)) as watched:
        yield from through(watched, batch_size)
        if not unknown and 0 < len(dropped := np.flatnonzero(times == 0)) < batch_size:
            watched.fetches.forget()
            yield from through(Subset(watched, dropped), len(dropped))  # type: ignore[arg-type]
    if times.max() > 1 or times.sum() + unknown != len(dataset):
        raise PlanError(
            "Where `training` is False, `loader` must give each row once, or a metric would be of other rows. Use a "
            "sampler and drop_last only in training, and leave rows out in `data`."
        )


def length(plan: TorchPlan, dataset: MapStyle, batch_size: int) -> int:
    """The batches in a pass for training. Raises TypeError if the loader does not tell, as `len` would."""
    with torch.random.fork_rng(devices=[]), closing(Watched(dataset)) as watched:
        loader = plan.loader(watched, batch_size, True)
    if not isinstance(loader, Sized):
        raise TypeError("The plan's loader has no length.")
    return len(loader)


def share_by_copying() -> None:
    """Have a loader's workers send their tensors through their pipe. torch would use /dev/shm and a socket."""
    if sys.platform == "linux":
        torch.UntypedStorage._new_shared = classmethod(lambda cls, size, device="cpu": cls(size))  # type: ignore[method-assign, assignment]  # noqa: SLF001
        ForkingPickler.register(torch.UntypedStorage, lambda storage: (_storage, (_as_array(storage),)))


def _as_array(storage: torch.UntypedStorage) -> np.ndarray:
    return torch.empty(0, dtype=torch.uint8).set_(storage).numpy()


def _storage(array: np.ndarray) -> torch.UntypedStorage:
    return torch.tensor(array).untyped_storage()


def _counted(loader: Iterable[object], watched: Watched, batch_size: int) -> Iterator[Batch]:
    if isinstance(loader, DataLoader):  # It has yet to begin, so whatever the plan has fetched was for a look.
        watched.fetches.forget()
    for content in loader:
        yield Batch(content, *watched.fetches.take(content, batch_size))
