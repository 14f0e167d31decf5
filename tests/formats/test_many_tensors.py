"""The paths that take many tensors as a batch agree with safetensors, and with the general ones."""

import json
import random

import numpy as np
import pytest

import gds_store as gs
from gds_store.formats.headers import safetensors
from gds_store.formats.tensors import into as into_module
from tests import support
from tests.formats import samples
from tests.formats.samples import assert_same, in_memory, numbers

NAMES = ["a", "b", "é", "", 'q"', "\\", "dtype", "__metadata__", "},", "a\n"]
ENTRY = '"x":{"dtype":"U8","shape":[0],"data_offsets":[0,0]}'
METADATA = [None, {}, {"format": "pt"}, {"k": ENTRY}, {"data_offsets": "01", "dtype": "U8"}]


def random_header(rng):
    """A file. About half of the headers have a byte changed, added or dropped."""
    members, end = [], 0
    for name in rng.choices(NAMES, [9, 9, 9, 3, 1, 1, 3, 1, 3, 1], k=rng.randrange(4)):
        code, bits = rng.choice([("U8", 8), ("F32", 32), ("BF16", 16), ("F4", 4)])
        shape = rng.choices([0, 1, 2, 2, 10], k=rng.randrange(3))
        offsets = [end, end := end + int(np.prod(shape)) * bits // 8]
        members.append((name, {"dtype": code, "shape": shape, "data_offsets": offsets}))
    if rng.random() < 0.5:
        members.insert(rng.choice([0, 0, 0, 1]), ("__metadata__", rng.choice(METADATA)))
    style = {"separators": (",", rng.choice([":", ": "])), "ensure_ascii": rng.random() < 0.5}
    text = "{" + ",".join(json.dumps(dict([m]), **style)[1:-1] for m in members) + "}  "
    if rng.random() < 0.5:
        at = rng.randrange(1, len(text))
        text = text[:at] + rng.choice(["", *'019,"{}[] \\-.']) + text[at + rng.randrange(2) :]
    return samples.framed(text.encode(), rng.randbytes(end + rng.choice([0] * 9 + [1])))


def header_of(payload):
    return safetensors.read_header(lambda at, n: payload[at : at + n], len(payload))


def is_excused(payload):
    """Unlike safetensors we take -0, any metadata, and a damaged entry whose name comes again."""
    text = payload[8:][: int.from_bytes(payload[:8], "little")]
    try:
        header, pairs = json.loads(text), json.loads(text, object_pairs_hook=list)
    except ValueError:
        return False
    metadata = header.get("__metadata__")
    is_odd = isinstance(metadata, dict) and {*map(type, metadata.values())} - {str}
    return is_odd or len(pairs) > len(header) or b"-0" in text


def test_a_header_means_what_it_does_to_safetensors():
    reference, accepted = support.optional("safetensors"), 0
    for seed in range(4000):
        payload = random_header(random.Random(seed))
        try:
            expected = dict(reference.deserialize(payload))
        except reference.SafetensorError:
            if not is_excused(payload):
                with pytest.raises(gs.FormatError):
                    header_of(payload)
            continue
        tensors, accepted = header_of(payload).tensors, accepted + 1
        assert tensors.keys() == expected.keys(), seed
        for name, stored in tensors.items():
            assert payload[stored.offset :][: stored.nbytes] == expected[name]["data"], seed
            assert (stored.packed or safetensors.code_of(stored.dtype)) == expected[name]["dtype"]
            assert stored.packed or list(stored.shape) == expected[name]["shape"], seed
    assert accepted > 1000


@pytest.mark.parametrize(
    "change", [{"shape": [1.0]}, {"shape": [True]}, {"data_offsets": [True, 2]}]
)
def test_a_tensor_is_not_excused_by_a_sound_one_like_it(change):
    sound = {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}
    header = {"a": sound, "b": sound | {"data_offsets": [1, 2]} | change}
    with pytest.raises(gs.FormatError, match="tensor 'b'"):
        header_of(samples.framed(json.dumps(header).encode(), bytes(2)))


def test_metadata_that_looks_like_a_tensor_stays_as_it_is():
    metadata = {"k": json.loads("{" + ENTRY + "}")}
    text = json.dumps({"__metadata__": metadata}).encode()
    assert header_of(samples.framed(text, b"")).metadata == metadata


@pytest.fixture(params=["numpy", "torch", "cupy"])
def convert(request):
    if request.param == "torch":
        return support.optional("torch").from_numpy
    return np.asarray if request.param == "numpy" else request.getfixturevalue("cupy").asarray


@pytest.mark.parametrize("shards", [1, 3])
def test_plain_tensors_go_in_runs_among_the_others(tmp_path, monkeypatch, convert, shards):
    rng = random.Random(shards)
    shapes = [(), (0, 2), (3,), (2, 5), (40_000,)]
    saved = {
        f"t{n}": numbers(*rng.choice(shapes), dtype=rng.choice(["u1", "f4", "i8"]), start=n)
        for n in range(90)
    }
    samples.write_shards(tmp_path, [dict([*saved.items()][n::shards]) for n in range(shards)])
    chosen = rng.sample(sorted(saved), 70)
    # Some stay NumPy's, so that devices and libraries change within a file.
    into = {n: rng.choice([convert, convert, np.asarray])(np.zeros_like(saved[n])) for n in chosen}
    strided = [name for name in chosen if saved[name].shape == (2, 5)][:3]
    into |= {name: convert(np.zeros((5, 2), saved[name].dtype)).T for name in strided}
    singly, read_into = [], into_module.read_into
    monkeypatch.setattr(
        into_module, "read_into", lambda *given: singly.append(given) or read_into(*given)
    )
    gs.load(tmp_path, into=into, select=chosen)
    assert_same(into, {name: saved[name] for name in chosen})
    assert len(singly) == len(strided) + sum(not saved[name].size for name in chosen)


@pytest.mark.parametrize("second", [np.s_[3:7], np.s_[0:4], np.s_[1:9:2]])
def test_an_overlap_among_plain_tensors_is_still_found(convert, second):
    saved = {"a": numbers(4), "b": numbers(4, start=50), "c": numbers(4, start=9)}
    location, flat = in_memory(samples.safetensors_bytes(saved)), convert(np.zeros(16, "f4"))
    with pytest.raises(ValueError, match="'a', 'b' share their memory"):
        gs.load(location, into={"a": flat[:4], "b": flat[second], "c": flat[12:]})
    gs.load(location, into={"a": flat[8:12], "b": flat[4:8], "c": flat[12:]})
    assert_same(flat[4:], np.concatenate([saved["b"], saved["a"], saved["c"]]))


def test_a_dtype_that_the_buffer_protocol_lacks():
    values = numbers(6).astype(support.optional("ml_dtypes").bfloat16)
    location = in_memory(samples.one_tensor("BF16", [6], values.tobytes()))
    out = np.zeros(12, values.dtype)
    assert_same(gs.load(location, into={"x": out[:6]})["x"], values)
    gs.load(location, into={"x": out[::2]})
    assert_same(out[::2], values)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        gs.load(location, into={"x": out[:6]})


def test_a_lazy_view_is_not_taken_for_its_memory():
    torch = support.optional("torch")
    location = in_memory(samples.safetensors_bytes({"x": np.array([1 + 2j], "c8")}))
    with pytest.raises(ValueError, match="lazy view"):
        gs.load(location, into={"x": torch.zeros(1, dtype=torch.complex64).conj()})


def test_views_of_a_freed_storage_are_refused():
    """FSDP frees its flat parameter so. The views then have their offsets for addresses."""
    flat = support.optional("torch").zeros(12)
    view, location = flat[4:8], in_memory(samples.safetensors_bytes({"x": numbers(4)}))
    flat.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory"):
        gs.load(location, into={"x": view})
    with pytest.raises(ValueError, match="no memory"):
        location[0].write("out", view)


def test_autograd_learns_of_each_tensor_in_a_run_unless_the_load_is_refused():
    torch = support.optional("torch")
    location = in_memory(samples.safetensors_bytes({name: numbers(2) for name in "abc"}))
    into = {name: torch.nn.Parameter(torch.zeros(2)) for name in "abc"}
    with pytest.raises(ValueError, match="shape"):
        gs.load(location, into=into | {"c": torch.zeros(3)})
    assert [tensor._version for tensor in into.values()] == [0, 0, 0]
    gs.load(location, into=into)
    assert [tensor._version for tensor in into.values()] == [1, 1, 1]


def test_a_run_waits_for_the_stream(cupy):
    saved = {name: numbers(1000) for name in "abc"}
    with cupy.cuda.Stream(non_blocking=True) as stream:
        into = {name: cupy.empty(1000, "f4") for name in saved}
        for array in [*into.values()] * 20:
            array.data.memset_async(0xFF, array.nbytes, stream)
        gs.load(in_memory(samples.safetensors_bytes(saved)), into=into)
    stream.synchronize()
    assert_same(into, saved)
