"""Federated learning for hospitals and other data holders, over RabbitMQ.

The names here and in `fedmq.optim` are the public interface; every other submodule is private. They load on first
use, so importing fedmq costs nothing and never imports torch.
"""

from typing import TYPE_CHECKING

from fedmq.shared import VERSION as __version__  # noqa: F401
from fedmq.shared import lazy as _lazy

if TYPE_CHECKING:
    from fedmq import optim as optim
    from fedmq.decoding import deserialize as deserialize
    from fedmq.node.state.policy import Policy as Policy
    from fedmq.node.state.query import Query as Query
    from fedmq.researcher.cohort import Cohort as Cohort
    from fedmq.researcher.display.comparison import compare as compare
    from fedmq.researcher.display.trackers import MLflow as MLflow
    from fedmq.researcher.display.trackers import TensorBoard as TensorBoard
    from fedmq.researcher.experiment import Experiment as Experiment
    from fedmq.researcher.federation import Federation as Federation
    from fedmq.researcher.federation import connect as connect
    from fedmq.researcher.remote.autograd import Autograd as Autograd
    from fedmq.researcher.remote.data import RemoteDataLoader as RemoteDataLoader
    from fedmq.researcher.remote.data import RemoteDataset as RemoteDataset
    from fedmq.researcher.remote.fixed_precision import FixedPrecision as FixedPrecision
    from fedmq.researcher.remote.hook import hook as hook
    from fedmq.researcher.remote.kind import Operation as Operation
    from fedmq.researcher.remote.kind import TensorKind as TensorKind
    from fedmq.researcher.remote.large_precision import LargePrecision as LargePrecision
    from fedmq.researcher.remote.logged import Logged as Logged
    from fedmq.researcher.remote.multi_pointer import MultiPointer as MultiPointer
    from fedmq.researcher.remote.pointer import Pointer as Pointer
    from fedmq.researcher.remote.shares import AdditiveShares as AdditiveShares
    from fedmq.researcher.remote.shares import share as share
    from fedmq.researcher.training.aggregators import Aggregator as Aggregator
    from fedmq.researcher.training.aggregators import FedNova as FedNova
    from fedmq.researcher.training.aggregators import Krum as Krum
    from fedmq.researcher.training.aggregators import Mean as Mean
    from fedmq.researcher.training.aggregators import Median as Median
    from fedmq.researcher.training.aggregators import TrimmedMean as TrimmedMean
    from fedmq.researcher.training.options import DP as DP
    from fedmq.researcher.training.options import Secure as Secure
    from fedmq.researcher.training.options import TopK as TopK
    from fedmq.researcher.training.schedules import Buffered as Buffered
    from fedmq.researcher.training.schedules import Cyclic as Cyclic
    from fedmq.researcher.training.schedules import Sync as Sync
    from fedmq.shared.algorithms.preprocessor import Preprocessor as Preprocessor
    from fedmq.shared.errors import BrokerError as BrokerError
    from fedmq.shared.errors import BudgetExceededError as BudgetExceededError
    from fedmq.shared.errors import CollinearityError as CollinearityError
    from fedmq.shared.errors import ConfigError as ConfigError
    from fedmq.shared.errors import ConvergenceError as ConvergenceError
    from fedmq.shared.errors import DataError as DataError
    from fedmq.shared.errors import FedmqError as FedmqError
    from fedmq.shared.errors import GetNotPermittedError as GetNotPermittedError
    from fedmq.shared.errors import ObjectNotFoundError as ObjectNotFoundError
    from fedmq.shared.errors import OperationError as OperationError
    from fedmq.shared.errors import OptimizerError as OptimizerError
    from fedmq.shared.errors import PlanError as PlanError
    from fedmq.shared.errors import PolicyError as PolicyError
    from fedmq.shared.errors import ProtocolError as ProtocolError
    from fedmq.shared.errors import RemoteObjectFoundError as RemoteObjectFoundError
    from fedmq.shared.errors import RoundError as RoundError
    from fedmq.shared.errors import SeparationError as SeparationError
    from fedmq.shared.plans.analysis import Analysis as Analysis
    from fedmq.shared.plans.analysis import column as column
    from fedmq.shared.plans.analysis import summed as summed
    from fedmq.shared.plans.sklearn_plan import SklearnPlan as SklearnPlan
    from fedmq.shared.plans.torch_plan import TorchPlan as TorchPlan
    from fedmq.shared.scopes import current_scope as current_scope
    from fedmq.shared.scopes import scope as scope
    from fedmq.shared.scopes import set_default_device as set_default_device
    from fedmq.shared.serde.bundle import serialize as serialize
    from fedmq.shared.serde.messages import ObjectMessage as ObjectMessage
    from fedmq.shared.serde.messages import ObjectRequestMessage as ObjectRequestMessage
    from fedmq.simulation import simulate as simulate
    from fedmq.virtual import VirtualNode as VirtualNode
else:
    __getattr__, __dir__ = _lazy.exports(
        __name__,
        {
            "decoding": ["deserialize"],
            "node.state.policy": ["Policy"],
            "node.state.query": ["Query"],
            "optim": ["optim"],
            "researcher.training.aggregators": ["Aggregator", "FedNova", "Krum", "Mean", "Median", "TrimmedMean"],
            "shared.algorithms.preprocessor": ["Preprocessor"],
            "researcher.cohort": ["Cohort"],
            "researcher.experiment": ["Experiment"],
            "researcher.federation": ["Federation", "connect"],
            "researcher.training.options": ["DP", "Secure", "TopK"],
            "researcher.remote.autograd": ["Autograd"],
            "researcher.remote.data": ["RemoteDataLoader", "RemoteDataset"],
            "researcher.remote.hook": ["hook"],
            "researcher.remote.kind": ["Operation", "TensorKind"],
            "researcher.remote.logged": ["Logged"],
            "researcher.remote.multi_pointer": ["MultiPointer"],
            "researcher.remote.pointer": ["Pointer"],
            "researcher.remote.fixed_precision": ["FixedPrecision"],
            "researcher.remote.large_precision": ["LargePrecision"],
            "researcher.remote.shares": ["AdditiveShares", "share"],
            "researcher.training.schedules": ["Buffered", "Cyclic", "Sync"],
            "researcher.display.comparison": ["compare"],
            "researcher.display.trackers": ["MLflow", "TensorBoard"],
            "shared.errors": [
                "BrokerError",
                "BudgetExceededError",
                "CollinearityError",
                "ConfigError",
                "ConvergenceError",
                "DataError",
                "FedmqError",
                "GetNotPermittedError",
                "ObjectNotFoundError",
                "OperationError",
                "OptimizerError",
                "PlanError",
                "PolicyError",
                "ProtocolError",
                "RemoteObjectFoundError",
                "RoundError",
                "SeparationError",
            ],
            "shared.plans.analysis": ["Analysis", "column", "summed"],
            "shared.plans.sklearn_plan": ["SklearnPlan"],
            "shared.plans.torch_plan": ["TorchPlan"],
            "shared.scopes": ["current_scope", "scope", "set_default_device"],
            "shared.serde.bundle": ["serialize"],
            "shared.serde.messages": ["ObjectMessage", "ObjectRequestMessage"],
            "simulation": ["simulate"],
            "virtual": ["VirtualNode"],
        },
    )
