"""However ranks have cut up a checkpoint, we read what PyTorch's own readers read."""

import itertools
import json
import pickle
import random

import numpy as np
import pytest

import gds_store as gs
from tests.support import optional

torch = optional("torch")
dcp = optional("torch.distributed.checkpoint")
planning = optional("torch.distributed.checkpoint.planner")
defaults = optional("torch.distributed.checkpoint.default_planner")
ours = optional("gds_store.adapters.torch")

pytestmark = pytest.mark.filterwarnings("ignore")

DTYPES = ["float32", "bfloat16", "float16", "float64", "int64", "uint8", "bool", "float8_e4m3fn"]
SAFETENSORS = dcp.filesystem.SerializationFormat.SAFETENSORS


def hugging_face(folder, **options):
    if torch.__version__ < "2.9":
        return dcp.HuggingFaceStorageWriter(str(folder), save_sharded=True, **options)
    return dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True, **options)


WRITERS = {
    "PyTorch's": dcp.FileSystemWriter,
    "a file for each chunk": lambda folder: dcp.FileSystemWriter(folder, False, False),
    "ours": ours.CheckpointWriter,
    "safetensors": hugging_face,
    "safetensors in .distcp": lambda f: dcp.FileSystemWriter(f, serialization_format=SAFETENSORS),
}


class Chunks(dcp.DefaultSavePlanner):
    """Gives a writer the chunks of whole tensors, so that one process can play all ranks."""

    def __init__(self, tensors, rng=None):
        self.tensors, self.rng = tensors, rng

    def resolve_data(self, item):
        chunk = item.tensor_data.chunk
        box = [slice(at, at + n) for at, n in zip(chunk.offsets, chunk.sizes, strict=True)]
        data = self.tensors[item.index.fqn][*box, ...].clone(memory_format=torch.contiguous_format)
        is_transposed = self.rng and data.ndim == 2 and self.rng.random() < 0.3
        return data.T.contiguous().T if is_transposed else data


def save(writer, tensors, boxes, rng=None):
    """`boxes` has each tensor's chunks in the order of the ranks that hold them."""
    items = [[] for _ in range(max(map(len, boxes.values())))]
    for name, tensor in tensors.items():
        properties = dcp.metadata.TensorProperties(tensor.dtype)
        for rank, box in enumerate(boxes[name]):
            corner = torch.Size(low for low, _ in box)
            chunk = dcp.ChunkStorageMetadata(corner, torch.Size(high - low for low, high in box))
            data = planning.TensorWriteData(chunk, properties, tensor.shape)
            index = dcp.metadata.MetadataIndex(name, corner)
            items[rank].append(dcp.WriteItem(index, planning.WriteItemType.SHARD, tensor_data=data))
    writer.set_up_storage_writer(True)
    plans = [writer.prepare_local_plan(dcp.SavePlan(some)) for some in items]
    plans, metadata = defaults.create_default_global_save_plan(plans)
    plans, planner = writer.prepare_global_plan(plans), Chunks(tensors, rng)
    writer.finish(metadata, [writer.write_data(plan, planner).wait() for plan in plans])


def tensor_of(rng):
    shape = [rng.choice([0, 1, 2, 5, 7, 12, 12, 200]) for _ in range(rng.choice([0, 1, 2, 2, 3]))]
    shape[1:-1] = [min(length, 5) for length in shape[1:-1]]
    values = np.random.default_rng(rng.getrandbits(32)).uniform(0, 200, shape)
    return torch.tensor(values).to(getattr(torch, rng.choice(DTYPES)))


def boxes_of(rng, box, depth=3):
    """Cut again and again, so that the chunks need form no grid."""
    if not depth or rng.random() < 0.2 or not all(high > low for low, high in box) or not box:
        return [box]
    low, high = box[axis := rng.randrange(len(box))]
    if high - low < 2:
        return [box]
    cut = rng.randrange(low + 1, high)
    halves = [[*box[:axis], half, *box[axis + 1 :]] for half in [(low, cut), (cut, high)]]
    return [part for half in halves for part in boxes_of(rng, half, depth - 1)]


def index_of(rng, shape):
    def term(n):
        ends = [rng.choice([None, rng.randint(-n - 1, n + 1)]) for _ in range(2)]
        terms = [slice(*ends), slice(*ends, rng.choice([-3, -1, 2, 7])), slice(None)]
        if n:
            terms += [rng.randrange(-n, n), np.array([rng.randrange(-n, n) for _ in range(6)])]
        return rng.choice(terms)

    terms = [term(n) for n in shape[: rng.randint(0, len(shape))]]
    if rng.random() < 0.2:
        terms.insert(rng.randint(0, len(terms)), None)
    return (*terms, ...)


def bits(tensor):
    kind = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize]
    return tensor.cpu().view(kind).numpy()


def assert_equal(found, expected, index=...):
    assert found.dtype == expected.dtype
    np.testing.assert_array_equal(bits(found), bits(expected)[index], strict=True)


def read_by(reader):
    described = reader.read_metadata().state_dict_metadata
    state = {n: torch.zeros(d.size, dtype=d.properties.dtype) for n, d in described.items()}
    dcp.load(state, storage_reader=reader)
    return state


def compare(rng, folder, expected):
    options = {"device": "cpu", "framework": "torch"}
    into = {name: torch.ones_like(tensor) for name, tensor in expected.items()}
    into |= {n: t.T.contiguous().T for n, t in into.items() if t.ndim == 2 and rng.random() < 0.5}
    by_reader = read_by(ours.CheckpointReader(folder))
    for found in gs.load(folder, **options), gs.load(folder, into=into), by_reader:
        assert found.keys() == expected.keys()
        for name, tensor in expected.items():
            assert_equal(found[name], tensor)
    with gs.open_tensors(folder, **options) as lazy:
        for name, tensor in expected.items():
            index = index_of(rng, tensor.shape)
            assert_equal(gs.load(folder, select={name: index}, **options)[name], tensor, index)
            for index in (index_of(rng, tensor.shape) for _ in range(6)):
                assert_equal(lazy[name][index], tensor, index)
            if tensor.ndim and tensor.numel():
                lists = [rng.choices(range(n), k=rng.randint(1, 4)) for n in tensor.shape]
                assert_equal(lazy[name].oindex[*map(np.array, lists)], tensor, np.ix_(*lists))
    travelled = pickle.loads(pickle.dumps(gs.open_array(folder, name=name, **options)))
    assert_equal(travelled[...], tensor)
    if tensor.is_floating_point():
        cast = {name: torch.ones(tensor.shape, dtype=torch.float16)}
        assert_equal(gs.load(folder, into=cast, select=name, cast=True)[name], tensor.half())


@pytest.mark.parametrize("form", WRITERS)
def test_checkpoints_of_any_ranks(tmp_path, form, long, seed, tally):
    for number in range(200 if long else 4):
        rng, folder = random.Random(f"{seed} {form} {number}"), tmp_path / str(number)
        tensors = {f"model.w{n}": tensor_of(rng) for n in range(4)}
        boxes = {name: boxes_of(rng, [(0, n) for n in t.shape]) for name, t in tensors.items()}
        save(WRITERS[form](folder), tensors, boxes, None if "safetensors" in form else rng)
        # PyTorch has no reader for the last form, and that of 2.8 lacks some dtypes of safetensors.
        if form == "safetensors" and torch.__version__ >= "2.9":
            tensors = read_by(dcp.HuggingFaceStorageReader(str(folder)))
        elif "safetensors" not in form:
            tensors = read_by(dcp.FileSystemReader(folder))
        try:
            compare(rng, folder, tensors)
        except Exception as error:
            error.add_note(f"checkpoint {number}: {boxes}")
            raise
        tally("distributed checkpoints")


QUARTERS = list(itertools.product([(0, 256), (256, 512)], repeat=2))


def in_quarters(writer):
    tensor = torch.arange(512.0 * 512).reshape(512, 512)
    save(writer, {"w": tensor}, {"w": QUARTERS})
    return tensor.numpy()


@pytest.mark.parametrize("form", ["ours", "safetensors"])
def test_a_slice_reads_its_own_bytes_straight_into_a_gpu(tmp_path, form, cupy):
    whole, transfers = in_quarters(WRITERS[form](tmp_path)), []
    with gs.open_tensors((gs.Store(tmp_path, on_transfer=transfers.append), "")) as lazy:
        assert lazy["w"].source.undecoded()[0] == 1
        transfers.clear()
        part = lazy["w"][250:260]
        assert sum(transfer.nbytes for transfer in transfers) == part.nbytes
        assert [t.reason for t in transfers if "on the host" in t.reason] == []
        np.testing.assert_array_equal(cupy.asnumpy(part), whole[250:260])
        np.testing.assert_array_equal(cupy.asnumpy(lazy["w"][::-9, 250:260]), whole[::-9, 250:260])


@pytest.mark.parametrize("form", ["ours", "safetensors"])
def test_a_checkpoint_in_a_bucket(tmp_path, form, s3):
    whole, store = in_quarters(WRITERS[form](tmp_path)), gs.Store(s3.url, options=s3.options)
    for path in tmp_path.iterdir():
        store.write(f"run/{path.name}", path.read_bytes())
    np.testing.assert_array_equal(gs.load((store, "run"), device="cpu")["w"], whole)
    np.testing.assert_array_equal(read_by(ours.CheckpointReader((store, "run")))["w"], whole)


def test_chunks_that_are_missing_or_left_over_are_refused(tmp_path):
    in_quarters(hugging_face(tmp_path))
    save(hugging_face(tmp_path), {"w": torch.ones(512, 512)}, {"w": [[(0, 512)] * 2]})
    with pytest.raises(gs.FormatError, match=r"'w': its chunk at \[0, 256\] overlaps.*two saves"):
        gs.load(tmp_path)
    next(tmp_path.glob("shard-00001-*")).unlink()
    with pytest.raises(gs.FormatError, match=r"'w': its chunks hold 196608 of its 262144 items"):
        gs.load(tmp_path)
    in_quarters(dcp.FileSystemWriter(tmp_path / "other"))
    (tmp_path / "other/__2_0.distcp").unlink()
    with pytest.raises(gs.NotFound, match=r"__2_0\.distcp.*the metadata names this shard"):
        gs.load(tmp_path / "other")


ROWS = [[(row, row + 1)] for row in range(4)]


@pytest.mark.parametrize(
    ("boxes", "lost", "cause"),
    [
        # The last rank's second file; an empty chunk that tells the length; a rank in the middle.
        ({"a": ROWS, "b": ROWS}, "shard-00004-model-00002", "lacks shard-00004-model-00002"),
        ({"a": ROWS, "b": [*ROWS[:2], [(4, 4)], [(2, 4)]]}, "shard-00004", "'b': its chunks"),
        ({"a": ROWS[:1], "b": [ROWS[0], [(4, 4)], [(1, 4)]]}, "shard-00002", "no file shard-00002"),
    ],
)
def test_a_ranks_file_is_missed_whichever_tensor_is_asked_for(tmp_path, boxes, lost, cause):
    tensors = {name: torch.rand(max(box[0][1] for box in some)) for name, some in boxes.items()}
    save(hugging_face(tmp_path, fqn_to_index_mapping={"a": 1, "b": 2}), tensors, boxes)
    assert gs.load(tmp_path, device="cpu").keys() == {"a", "b"}
    for path in tmp_path.glob(f"{lost}*"):
        path.unlink()
    with pytest.raises(gs.FormatError, match=cause):
        gs.load(tmp_path, select="a")


def test_the_last_stage_of_a_pipeline_is_missed(tmp_path):
    writer = hugging_face(tmp_path, fqn_to_index_mapping={"a": 1, "b": 2})
    save(writer, {"a": torch.ones(1), "b": torch.ones(1)}, {"a": ROWS[:1], "b": ROWS[:1]})
    [last] = tmp_path.glob("*-00002-of-*")
    last = last.rename(tmp_path / last.name.replace("shard-00001", "shard-00002"))
    assert gs.load(tmp_path, device="cpu").keys() == {"a", "b"}
    last.unlink()
    with pytest.raises(gs.FormatError, match=r"lacks shard-\*-model-00002-of-00002"):
        gs.load(tmp_path)


def without_the_last_rank(form, folder, files):
    save(WRITERS[form](folder), {"w": torch.arange(4.0)}, {"w": ROWS})
    [last] = folder.glob(files)
    last.unlink()


@pytest.mark.parametrize("form", ["ours", "PyTorch's", "safetensors in .distcp"])
def test_the_last_rank_is_missed_in_every_form_with_metadata(tmp_path, form):
    without_the_last_rank(form, tmp_path, "__3_*")
    with pytest.raises(gs.NotFound, match="the metadata names this shard"):
        gs.load(tmp_path)


def test_without_metadata_only_the_callers_shapes_can_miss_the_last_rank(tmp_path):
    without_the_last_rank("safetensors", cut := tmp_path / "cut", "shard-00004-*")
    save(hugging_face(whole := tmp_path / "whole"), {"w": torch.arange(3.0)}, {"w": ROWS[:3]})
    assert contents(cut) == contents(whole)
    with pytest.raises(ValueError, match="shape"):
        gs.load(cut, into={"w": torch.empty(4)})


def contents(folder):
    """The order of a header's keys differs by chance, so they are parsed."""
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    ends = {name: 8 + int.from_bytes(data[:8], "little") for name, data in files.items()}
    return {n: (json.loads(data[8 : ends[n]]), data[ends[n] :]) for n, data in files.items()}
