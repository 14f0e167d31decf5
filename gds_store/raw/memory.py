"""For implementers: any library's arrays as memory to fill, new arrays, and copies between them."""

from gds_store.memory.allocators import BYTES, NUMPY, Allocator, Array, allocator, brought
from gds_store.memory.arrays import plain
from gds_store.memory.borrow import borrow, is_instance
from gds_store.memory.caller import Caller
from gds_store.memory.copies import copy
from gds_store.memory.devices import resolve as resolve_device
from gds_store.memory.dtypes import numpy_dtype
from gds_store.memory.regions import Memory
