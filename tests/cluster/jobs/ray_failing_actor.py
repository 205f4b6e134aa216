"""An actor fails, and another relays its error to the driver."""

import ray


@ray.remote
class Scorer:
    def score(self, sample):
        return sample["reward"]  # <-


@ray.remote
class Runner:
    def run(self):
        return ray.get(Scorer.remote().score.remote({}))


ray.init(num_cpus=2, object_store_memory=100_000_000, include_dashboard=False, _node_ip_address="127.0.0.1")
ray.get(Runner.remote().run.remote())
