"""For implementers: work on other threads that bears Ctrl-C, cancellation and forks."""

from gds_store.runtime.ahead import Ahead
from gds_store.runtime.futures import submit
from gds_store.runtime.process import Process, per_process
from gds_store.runtime.workers import and_finally, check_cancelled, for_each, io_depth
from gds_store.store.aio import offload
