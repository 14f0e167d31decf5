"""A JAX array on several devices is taken wherever one on a single device is."""

from tests.support import optional, python

PROGRAM = """
    import sys
    import jax, ml_dtypes, numpy as np, pytest
    from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
    import gds_store as gs

    store = gs.Store(sys.argv[1], device="cpu")
    mesh = Mesh(np.array(jax.devices()[::-1]).reshape(2, 2), ("x", "y"))
    values = np.arange(4 * 8 * 2).reshape(4, 8, 2).astype(ml_dtypes.bfloat16)
    cache = gs.TensorCache(host_bytes=1 << 24)
    for spec in [P(), P("x"), P(("y", "x")), P(None, "y"), P("y", "x"), P(None, None, "x")]:
        array = jax.device_put(values, NamedSharding(mesh, spec))
        scalar = jax.device_put(np.float32(3), NamedSharding(mesh, P()))
        gs.save((store, "a.safetensors"), {"w": array, "s": scalar}, shard_bytes=9)
        gs.save((store, "b.safetensors"), {"w": array, "s": scalar}, wait=False).result()
        for name in ("a.safetensors", "b.safetensors"):
            found = gs.load((store, name))
            assert np.array_equal(found["w"], values) and found["s"] == 3, spec
        store.write("bytes", [array, array])
        assert store.read_bytes("bytes") == 2 * values.tobytes(), spec
        cache.put(str(spec), array)
        assert np.array_equal(cache.get(str(spec)), values), spec
        [found] = gs.Flow.from_iter([array]).map_gpu(lambda batch: batch, devices="cpu")
        assert np.array_equal(found, values), spec
        with pytest.raises(ValueError, match="read-only"):
            store.read_into("bytes", array)
"""


def test_every_sharding_gives_the_whole_array(tmp_path):
    optional("jax")
    flags = "--xla_force_host_platform_device_count=4"
    python(PROGRAM, tmp_path, JAX_PLATFORMS="cpu", XLA_FLAGS=flags)
