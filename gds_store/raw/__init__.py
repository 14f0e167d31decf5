"""The API for those who write a format or an adapter. This module has objects, files and paths.

Its names and those of its submodules may change between minor releases, unlike the users' API.
"""

from gds_store import checks
from gds_store.errors import Operation
from gds_store.extras import check_release, need
from gds_store.paths import StrPath, names_directory, to_key
from gds_store.ranges import clamped_span
from gds_store.services.metadata import Version
from gds_store.services.secrets import redact
from gds_store.store.base import StoreBase
from gds_store.store.endings import Moment, close_wrappers
from gds_store.store.handle import Handle
from gds_store.store.locations import Location, locate, naming
from gds_store.store.new_version import NewVersion
from gds_store.store.raw_file import RawFile
from gds_store.store.read_ahead import ReadAhead
from gds_store.store.read_file import ReadFile
from gds_store.store.write_file import WriteFile
