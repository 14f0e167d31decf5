"""For implementers: a flow's `source` and `operators`, run as one consumer's share of an epoch."""

from gds_store.flow.epoch import Consumer, EpochPlan, Even, Position
from gds_store.formats.tables.table import Table
from gds_store.formats.tables.tags import untagged
