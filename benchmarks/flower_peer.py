"""Flower's fastest networked path, `start_server`, on the same model. `compare.py` runs it in Flower's environment.

python flower_peer.py server|client PORT SIZE TENSORS NODES ROUNDS
"""

import itertools
import json
import sys
import time

import flwr
import torch

role, (port, size, tensors, nodes, rounds) = sys.argv[1], map(int, sys.argv[2:])
torch.set_num_threads(1)
model = torch.nn.ParameterList(torch.rand(size // tensors) for _ in range(tensors))
where = {"server_address": f"127.0.0.1:{port}", "grpc_max_message_length": 2**31 - 1}


class Client(flwr.client.NumPyClient):
    def fit(self, parameters, config):
        with torch.no_grad():
            for parameter, array in zip(model, parameters, strict=True):
                parameter.copy_(torch.from_numpy(array)).add_(1)
        return [parameter.detach().numpy() for parameter in model], 16, {}


class Timed(flwr.server.strategy.FedAvg):
    ends = []

    def evaluate(self, server_round, parameters):
        self.ends.append(time.perf_counter())


if role == "client":
    flwr.client.start_client(client=Client().to_client(), insecure=True, **where)
else:
    start = flwr.common.ndarrays_to_parameters([parameter.detach().numpy() for parameter in model])
    strategy = Timed(fraction_evaluate=0, min_fit_clients=nodes, min_available_clients=nodes, initial_parameters=start)
    flwr.server.start_server(config=flwr.server.ServerConfig(rounds), strategy=strategy, **where)
    print("seconds", json.dumps([after - before for before, after in itertools.pairwise(Timed.ends)]), flush=True)
