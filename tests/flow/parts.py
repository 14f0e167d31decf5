"""Stands where `map_gpu` would, to see the parts that a source gives."""

import numpy as np

from gds_store.flow.contract import Operator, UnreadPart


class TakesParts(Operator):
    name, takes_parts = "takes_parts", True

    def __init__(self, use):
        self.use = use

    def run(self, items, run):
        for part, number in list(items):  # They can be read after the source has ended.
            yield self.use(part), number


def filled(part):
    assert isinstance(part, UnreadPart)
    part.read_into(out := np.empty(part.layout.shape, part.layout.dtype))
    return out


def through_parts(flow, use=filled):
    return flow._then(TakesParts(use)).collect()


def parts_of(flow):
    return flow.source, flow.operators
