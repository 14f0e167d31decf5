"""For implementers: reading and saving arrays in files. An `ArrayEntry` says where one lies."""

from gds_store.formats.arrays.catalog import ArrayEntry, Rename
from gds_store.formats.arrays.destinations import ArrayFactory, may_cast
from gds_store.formats.arrays.into import fill, read_into
from gds_store.formats.headers import Stored, listed, parse_json
from gds_store.formats.headers.safetensors import INDEX_SUFFIX
from gds_store.formats.headers.torch_load import refusal
from gds_store.formats.lazy import ArraySource, LazyArray
from gds_store.formats.save.parts import SavedPart, part_of, size_of, write
from gds_store.formats.save.permissions import Permissions, strictest
from gds_store.formats.save.replacement import FileSet, Replacement
from gds_store.formats.tensors import Tensors, batches
from gds_store.formats.tensors.allocate import read_tensors
from gds_store.formats.tensors.archives import SavedTensors
from gds_store.formats.tensors.dtensors import is_dtensor, local_part
from gds_store.formats.tensors.ranks import Ranks
from gds_store.formats.tensors.state_dict import fill_state_dict
