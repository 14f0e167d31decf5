"""For implementers: the built-in services, for adapters that share them with other clients."""

from gds_store.services.contract import Service, Writer
from gds_store.services.fs.drafts import RESERVED as DRAFT_PREFIX
from gds_store.services.fs.service import FsService
from gds_store.services.fs.writer import restrict
from gds_store.services.fsspec.failures import translating as translating_fsspec
from gds_store.services.opendal import forks as opendal_forks
from gds_store.services.secrets import scrub, without_secrets
from gds_store.services.urls import local_path, of_filesystem, of_operator
from gds_store.services.urls import split as split_url
