"""What the tests of `map_gpu` share: nodes in this process, and runs with their reports."""

import pickle
import threading

import gds_store as gs
from gds_store.flow.offload.local import local_processor
from gds_store.flow.offload.processor import Processor


def double(batch):
    return batch * 2


def reported(flow):
    """The results, and the report of the last operator."""
    reports = []
    return flow.collect(on_report=reports.append), reports[0].stages[-2]


def mapped(items, kernel=double, **options):
    return gs.Flow.from_iter(items).map_gpu(kernel, **options)


def flow_threads():
    return [thread for thread in threading.enumerate() if thread.name == "gds-flow"]


class Node(Processor):
    """Gets portable batches by pickle, as a remote one does. `before(name, batch)` may raise."""

    def __init__(self, name, kernel, before):
        self.name, self.before, self.closed = name, before, False
        self.local = local_processor(kernel, "cpu")

    def run(self, batch):
        self.before(self.name, batch)
        return self.local.run(pickle.loads(pickle.dumps(batch)) if batch.portable else batch)

    def close(self):
        self.closed = True
        self.local.close()


class Pool:
    def __init__(self, *names, before=lambda name, batch: None):
        self.names, self.before, self.nodes = names, before, []

    def __gds_processors__(self, kernel):
        self.nodes = [Node(name, kernel, self.before) for name in self.names]
        return self.nodes
