"""The names that the adapters for PyTorch, transformers and vLLM need of formats and flows."""

from gds_store import checks
from gds_store.flow.epoch import Consumer, EpochPlan, Even, Position
from gds_store.flow.tensors import as_tensors
from gds_store.formats.arrays.into import fill, read_into
from gds_store.formats.arrays.saved_tensors import SavedTensors
from gds_store.formats.headers import parse_json
from gds_store.formats.headers.distributed import read_metadata, read_value
from gds_store.formats.lazy import LazyArray
from gds_store.formats.mirror import Mirror, is_usable_in_place
from gds_store.formats.mirror.folders import origin_of
from gds_store.formats.mirror.listing import list_model
from gds_store.formats.save.files import checked_metadata, safetensors_file, tensor_of
from gds_store.formats.save.model_folder import ModelFolder
from gds_store.formats.save.parts import Deferred, SavedPart, part_of, write_arrays
from gds_store.formats.save.pending import pending_files
from gds_store.formats.save.replacement import FileSet, Replacement
from gds_store.formats.tensors import Tensors
from gds_store.formats.tensors.module import load_model
from gds_store.formats.tensors.weights import Weights, safetensors_dtype, tensors_in, torch_dtype
from gds_store.runtime.pool import ThreadPool
from gds_store.runtime.process import Process, fork_safe_lock
from gds_store.runtime.workers import and_finally
from gds_store.store.locations import naming
