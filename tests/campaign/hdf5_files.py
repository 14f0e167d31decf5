"""Random HDF5 datasets, drawn from what h5py, hdf5plugin and the C library can write."""

import ctypes
import math
from random import Random

import numpy as np

from tests.support import optional

h5py, hdf5plugin = optional("h5py"), optional("hdf5plugin")
h5d, h5p, h5t = h5py.h5d, h5py.h5p, h5py.h5t

# For the two settings that h5py does not wrap.
LIBRARY = ctypes.CDLL(h5p.__file__)
DONT_FILTER_PARTIAL_CHUNKS = 2
ERRORS = OSError, ValueError, TypeError, RuntimeError, KeyError
NUMBERS = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"]


def any_type(random, depth=0):
    """An HDF5 type. Many have no equal in NumPy, so that HDF5 converts them."""
    kinds = ["number"] * 10 + ["bits", "float", "text", "enum", "bool", "opaque", "bitfield"]
    kinds += ["record", "record", "array", "varying"] * (depth < 2)
    match random.choice(kinds):
        case "number":
            return h5t.py_create(np.dtype(random.choice("<<>") + random.choice(NUMBERS)))
        case "bits":
            kind = random.choice([h5t.STD_I16LE, h5t.STD_U32BE, h5t.STD_I32LE]).copy()
            kind.set_precision(random.randint(9, 13))
            kind.set_offset(random.randint(0, 3))
        case "float":
            kind = random.choice([h5t.IEEE_F32LE, h5t.IEEE_F32BE, h5t.NATIVE_LDOUBLE]).copy()
            if kind.get_size() == 4 and random.random() < 0.5:
                kind.set_ebias(120)
            elif kind.get_size() == 4:  # bfloat16
                kind.set_fields(15, 7, 8, 0, 7)
                kind.set_precision(16)
                kind.set_size(2)
        case "text":
            (kind := h5t.C_S1.copy()).set_size(random.randint(1, 6))
            kind.set_strpad(random.choice([h5t.STR_NULLTERM, h5t.STR_NULLPAD, h5t.STR_SPACEPAD]))
            kind.set_cset(random.choice([h5t.CSET_ASCII, h5t.CSET_UTF8]))
        case "enum":
            base = random.choice(["u1", ">i2", "<i4"])
            return h5t.py_create(h5py.enum_dtype({f"n{n}": n for n in range(50)}, base), True)
        case "bool":
            return h5t.py_create(np.dtype(bool))
        case "opaque":
            dtype = random.choice([np.dtype("V3"), h5py.opaque_dtype(np.dtype("M8[s]"))])
            return h5t.py_create(dtype)
        case "bitfield":
            return random.choice([h5t.STD_B8LE, h5t.STD_B16BE, h5t.STD_B32LE])
        case "array":
            return h5t.array_create(any_type(random, 2), random.choice([(2,), (3, 2)]))
        case "varying":
            dtype = random.choice([h5py.string_dtype(), h5py.vlen_dtype("i2")])
            return h5t.py_create(dtype, True)
        case "record":
            members = [any_type(random, depth + 1) for _ in range(random.randint(1, 3))]
            # h5py overruns its buffer if a field has less room in the file than it needs in NumPy.
            sizes = [max(member.get_size(), member.dtype.itemsize) for member in members]
            ends = np.cumsum([size + random.choice([0, 0, 3]) for size in sizes]).tolist()
            kind = h5t.create(h5t.COMPOUND, ends[-1])
            for i in random.sample(range(len(members)), len(members)):
                kind.insert(b"field%d" % i, ends[i] - sizes[i], members[i])
    return kind


def any_values(random, shape, dtype):
    rng = np.random.default_rng(random.getrandbits(32))
    shape, dtype = shape + dtype.shape, dtype.base
    values, numbers = np.zeros(shape, dtype), np.asarray(rng.integers(-20, 50, shape))
    if dtype.names:
        for name in dtype.names:
            values[name] = any_values(random, shape, dtype[name])
    elif dtype.hasobject:
        is_text = h5py.check_string_dtype(dtype)
        for at, n in np.ndenumerate(numbers % 4):
            values[at] = "é" * n if is_text else np.arange(n + 1, dtype="i2")
    elif dtype.kind == "V" or (dtype.kind in "iu" and not dtype.metadata and random.random() < 0.2):
        values = np.frombuffer(rng.bytes(values.nbytes), dtype).reshape(shape)
    else:
        values[...] = (abs(numbers) if dtype.kind == "u" or dtype.metadata else numbers).astype(
            dtype
        )
    return values


def any_plugin(random, dtype, chunk):
    pick = random.choice
    plugins = [
        hdf5plugin.Bitshuffle(pick([0, 8, 64]), pick(["none", "lz4", "zstd"])),
        hdf5plugin.Blosc(pick(["lz4", "zstd", "zlib", "blosclz"]), pick([1, 5]), pick([0, 1, 2])),
        hdf5plugin.Blosc2(pick(["lz4", "zstd"]), pick([1, 5]), pick([0, 1, 2])),
        hdf5plugin.BZip2(pick([1, 9])),
        hdf5plugin.LZ4(pick([0, 64])),
        hdf5plugin.Zstd(pick([1, 9])),
    ]
    if dtype in ("<f4", "<f8") and min(chunk) > 1 and len(chunk) < 4:
        plugins += [hdf5plugin.Zfp(**pick([{"rate": 8}, {"accuracy": 0.1}, {"reversible": True}]))]
    return pick(plugins)


def add_filters(random, plist, dtype, chunk):
    usual = [[], [], [], ["gzip"], ["gzip"], ["shuffle", "gzip"], ["shuffle", "gzip"], ["shuffle"]]
    names = ["gzip", "shuffle", "fletcher32", "lzf", "szip"]
    rare = [random.sample(names, random.randint(1, 3)) for _ in range(2)]
    # After a filter that compresses, these two read memory that nobody has set.
    rare += [[random.choice(["scaleoffset", "nbit"]), *random.sample(names[:4], 1)], ["nbit"]]
    rare += [["plugin"], ["plugin"], ["plugin", "fletcher32"], ["unknown"]]
    for name in random.choice(usual + rare):
        if name == "gzip":
            plist.set_deflate(random.choice([0, 1, 9]))
        elif name == "shuffle":
            plist.set_shuffle()
        elif name == "fletcher32":
            plist.set_fletcher32()
        elif name == "szip" and math.prod(chunk) >= 8 and dtype.kind in "iuf":
            plist.set_szip(h5py.h5z.SZIP_NN_OPTION_MASK, 8)
        elif name == "scaleoffset" and dtype.kind in "iuf":
            plist.set_scaleoffset(*((0, 2) if dtype.kind == "f" else (2, 0)))
        elif name == "plugin" and not dtype.hasobject:
            plugin = any_plugin(random, dtype, chunk)
            plist.set_filter(plugin.filter_id, h5py.h5z.FLAG_OPTIONAL, plugin.filter_options)
        elif code := {"lzf": 32000, "nbit": 5, "unknown": 300}.get(name):
            plist.set_filter(code, h5py.h5z.FLAG_OPTIONAL)


def any_dataset(random, group, name, folder):
    """Raises what h5py raises if it cannot write that combination."""
    kind = any_type(random)
    shape = tuple(random.choice([0, *range(1, 10)] * 3 + [40]) for _ in range(random.randint(0, 3)))
    dtype, most, plist = kind.dtype, shape, h5p.create(h5p.DATASET_CREATE)
    layout = random.choice(["contiguous"] * 3 + ["compact", "external"] + ["chunked"] * 15)
    if layout == "chunked" and shape:
        most = tuple(random.choice([n or 1, n or 1, n + 7, h5py.h5s.UNLIMITED]) for n in shape)
        chunk = tuple(random.randint(1, min(m, n + 2)) for n, m in zip(shape, most, strict=True))
        plist.set_chunk(chunk)
        add_filters(random, plist, dtype, chunk)
        if random.random() < 0.15:
            LIBRARY.H5Pset_chunk_opts(ctypes.c_int64(plist.id), DONT_FILTER_PARTIAL_CHUNKS)
    elif layout == "compact":
        plist.set_layout(h5d.COMPACT)
    elif layout == "external":
        (folder / f"{name}.raw").write_bytes(b"")
        plist.set_external(bytes(folder / f"{name}.raw"), 0, h5py.h5f.UNLIMITED)
    if not dtype.hasobject:
        if (fill := random.random()) < 0.4 and not dtype.shape and dtype.kind != "S":
            plist.set_fill_value(any_values(random, (1,), dtype))
        elif fill > 0.9:
            LIBRARY.H5Pset_fill_value(ctypes.c_int64(plist.id), ctypes.c_int64(kind.id), None)
        if random.random() < 0.2:
            plist.set_fill_time(random.choice([h5d.FILL_TIME_NEVER, h5d.FILL_TIME_ALLOC]))
    if random.random() < 0.1:
        plist.set_alloc_time(h5d.ALLOC_TIME_EARLY)
    space = h5py.h5s.create_simple(shape, most) if shape else h5py.h5s.create(h5py.h5s.SCALAR)
    dataset = h5py.Dataset(h5d.create(group.id, name.encode(), kind, space, dcpl=plist))
    write(random, dataset)
    return dataset


def write(random, dataset):
    """All of it, some boxes, or nothing. Then it may be resized, or get a chunk unfiltered."""
    shape, dtype = dataset.shape, dataset.dtype
    for is_whole in random.choice([[True]] * 4 + [[False], [False, False], []]) * bool(
        dataset.size
    ):
        starts = tuple(0 if is_whole else random.randrange(n) for n in shape)
        lengths = tuple(
            n if is_whole else random.randint(1, n - at)
            for at, n in zip(starts, shape, strict=True)
        )
        space = memory = dataset.id.get_space()
        if shape:
            space.select_hyperslab(starts, lengths)
            memory = h5py.h5s.create_simple(lengths)
        dataset.id.write(memory, space, any_values(random, lengths, dtype), h5t.py_create(dtype))
    if not dataset.chunks:
        return
    if random.random() < 0.2:
        dataset.resize([random.randint(0, most or 12) for most in dataset.maxshape])
    elif random.random() < 0.1 and dataset.size and dataset.id.get_type() == h5t.py_create(dtype):
        count = dataset.id.get_create_plist().get_nfilters()
        data = any_values(random, dataset.chunks, dtype).tobytes()
        dataset.id.write_direct_chunk((0,) * len(shape), data, (1 << count) - 1)


def any_options(random):
    """For `h5py.File`."""
    options = {
        "libver": random.choice([None, None, "earliest", "latest", ("v108", "latest")]),
        "userblock_size": random.choice([0, 0, 0, 512, 1 << 17]),
        "track_order": random.random() < 0.3,
    }
    if random.random() < 0.1:
        options |= {"alignment_threshold": 1, "alignment_interval": 512}
    elif random.random() < 0.1 and not options["userblock_size"]:
        options |= {"fs_strategy": "page"}
    return options


def any_file(random, folder):
    """Writes main.h5, and perhaps more. Returns a name in it, and whether its data lies elsewhere.

    Both files have the same paths, so that looking in the wrong one goes unnoticed by HDF5.
    """
    (folder / "sub").mkdir()
    with (
        h5py.File(folder / "main.h5", "w", **any_options(random)) as main,
        h5py.File(folder / "sub/other.h5", "w", **any_options(random)) as other,
    ):
        is_linked = random.random() < 0.2
        home, decoy = (other, main) if is_linked else (main, other)
        decoy["entry/data"] = [-1, -2, -3]
        dataset = any_dataset(random, home.create_group("entry"), "data", folder)
        name, is_elsewhere = "entry/data", bool(dataset.external)
        if is_linked:
            main["away"] = h5py.ExternalLink("sub/other.h5", target := random.choice(["/", name]))
            name = f"away/{name}" if target == "/" else "away"
        for number in range(random.choice([0, 0, 1, 2])):
            parent, _, leaf = name.rpartition("/")
            if parent and random.random() < 0.5:
                main[f"link{number}"], name = h5py.SoftLink(parent), f"link{number}/./{leaf}"
            else:
                main[f"plot/é{number}"], name = h5py.SoftLink(f"/{name}"), f"/plot//é{number}"
        if dataset.size and dataset.ndim and dataset.dtype.kind in "iuf" and random.random() < 0.1:
            is_apart = is_linked and random.random() < 0.5
            place = ("sub/other.h5", "entry/data") if is_apart else (".", name)
            layout = h5py.VirtualLayout((3, *dataset.shape), dataset.dtype)
            layout[0] = layout[2] = h5py.VirtualSource(*place, shape=dataset.shape)
            main.create_virtual_dataset(name := "virtual", layout, fillvalue=7)
            is_elsewhere |= is_linked
    return name, is_elsewhere


def written_and_read(seed, folder):
    """What `any_file` returns, and h5py's values. Either is None if h5py fails."""
    try:
        name, is_elsewhere = any_file(Random(seed), folder)
    except ERRORS:
        return None
    try:
        with h5py.File(folder / "main.h5") as file:
            return name, is_elsewhere, file[name][...]
    except ERRORS:
        return name, is_elsewhere, None
