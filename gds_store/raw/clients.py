"""The names that the adapters for fsspec, OpenDAL and Zarr need of files and services."""

from gds_store.memory.allocators import BYTES, NUMPY
from gds_store.paths import names_directory
from gds_store.ranges import clamped_span
from gds_store.runtime.futures import submit
from gds_store.runtime.process import per_process
from gds_store.services.contract import Service, Writer
from gds_store.services.fs.drafts import RESERVED as DRAFT_PREFIX
from gds_store.services.fs.writer import restrict
from gds_store.services.fsspec.failures import translating as translating_fsspec
from gds_store.services.opendal import forks as opendal_forks
from gds_store.services.secrets import scrub, without_secrets
from gds_store.services.urls import local_path, of_filesystem, of_operator
from gds_store.services.urls import split as split_url
from gds_store.store.endings import Moment, close_wrappers
from gds_store.store.new_version import NewVersion
from gds_store.store.read_ahead import ReadAhead
from gds_store.store.read_file import ReadFile
from gds_store.store.write_file import WriteFile
