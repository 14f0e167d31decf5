"""The API for those who write a format or an adapter.

Its names may change between minor releases, unlike the users' API.
"""

from gds_store.errors import Operation
from gds_store.extras import need
from gds_store.formats.arrays.open import array_at
from gds_store.memory.allocators import Allocator, Array, allocator
from gds_store.memory.borrow import borrow
from gds_store.memory.copies import copy
from gds_store.memory.regions import Memory
from gds_store.memory.rows import Rows
from gds_store.paths import StrPath, to_key
from gds_store.runtime.workers import check_cancelled, for_each, io_depth
from gds_store.services.metadata import Version
from gds_store.services.secrets import redact
from gds_store.store.aio import offload
from gds_store.store.base import StoreBase
from gds_store.store.handle import Handle
from gds_store.store.locations import Location, locate
from gds_store.store.raw_file import RawFile
from gds_store.store.together import together
from gds_store.system import cache_folder
