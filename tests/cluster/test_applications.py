import os
import runpy

import numpy as np
import pytest

import gds_store as gs
from tests.support import REPOSITORY, example, noise, optional

# NIST SP 800-38A, F.5.1, F.5.3 and F.5.5.
COUNTER = bytes(range(0xF0, 0x100))
PLAINTEXT = bytes.fromhex(
    "6bc1bee22e409f96e93d7e117393172a ae2d8a571e03ac9c9eb76fac45af8e51"
    "30c81c46a35ce411e5fbc1191a0a52ef f69f2445df4f9b17ad2b417be66c3710"
)
CIPHERTEXTS = {
    "2b7e151628aed2a6abf7158809cf4f3c": (
        "874d6191b620e3261bef6864990db6ce 9806f66b7970fdff8617187bb9fffdff"
        "5ae4df3edbd5d35e5b4f09020db03eab 1e031dda2fbe03d1792170a0f3009cee"
    ),
    "8e73b0f7da0e6452c810f32b809079e562f8ead2522c6b7b": (
        "1abc932417521ca24f2b0459fe7e6e0b 090339ec0aa6faefd5ccc2c6f4ce8e94"
        "1e36b26bd1ebc670d1bd1d665620abf7 4f78a7f6d29809585a97daec58c6b050"
    ),
    "603deb1015ca71be2b73aef0857d77811f352c073b6108d72d9810a30914dff4": (
        "601ec313775789a5b7a7f504bbf3d228 f443e3ca4d62b59aca84e990cacaf5c5"
        "2b0930daa23de94ce87017ba2d84988d dfc9c58db67aada613c2dd08457941a6"
    ),
}


@pytest.fixture(scope="module")
def aes():
    optional("cryptography")
    return runpy.run_path(str(REPOSITORY / "examples/encrypt_file.py"))


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("cupy")
    return request.param


def reference(key, counter, data):
    ciphers = optional("cryptography.hazmat.primitives.ciphers")
    cipher = ciphers.Cipher(ciphers.algorithms.AES(key), ciphers.modes.CTR(counter))
    return cipher.encryptor().update(data)


def encrypt(aes, folder, data, *arguments, **options):
    (folder / "plain").write_bytes(data)
    pieces = aes["encrypted"]((gs.Store(folder, device="cpu"), "plain"), *arguments, **options)
    return b"".join(map(bytes, pieces))


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_nvrtc_compiles_the_kernel(cupy, aes, architecture):
    nvrtc = cupy.cuda.nvrtc
    program = nvrtc.createProgram(aes["SOURCE"], "aes_ctr.cu", [], [])
    try:
        nvrtc.compileProgram(program, [f"--gpu-architecture={architecture}"])
        assert not nvrtc.getProgramLog(program).strip("\0")
        assert b"aes_ctr" in nvrtc.getCUBIN(program)
    finally:
        nvrtc.destroyProgram(program)


@pytest.mark.parametrize("key", CIPHERTEXTS, ids=lambda key: f"AES-{4 * len(key)}")
def test_the_nist_vectors(aes, device, tmp_path, key):
    found = encrypt(aes, tmp_path, PLAINTEXT, bytes.fromhex(key), COUNTER, 32, devices=[device])
    assert found == bytes.fromhex(CIPHERTEXTS[key])


@pytest.mark.parametrize("start", [2**32 - 70, 2**64 - 70, 2**128 - 70])
def test_the_counter_carries_across_chunks_and_words(aes, device, tmp_path, start):
    key, counter, data = noise(32), start.to_bytes(16), noise(5 * 1024 + 21)
    options = {"devices": [device], "batching": gs.batching.Fixed(3)}
    found = encrypt(aes, tmp_path, data, key, counter, 1024, **options)
    assert found == reference(key, counter, data)


def test_no_counter_repeats_however_chunks_are_spread(aes, pool, tmp_path):
    key, zeros = noise(16), bytes(12 * 512)
    shares = gs.schedule.Static([1, 1, 1])
    options = {"devices": ["cpu"], "batching": gs.batching.Fixed(2), "schedule": shares}
    stream = encrypt(aes, tmp_path, zeros, key, COUNTER, 512, pool=pool, **options)
    assert stream == reference(key, COUNTER, zeros)
    assert len(np.unique(np.frombuffer(stream, "V16"))) == len(zeros) // 16


def test_a_bad_key_counter_or_chunk_size_is_refused(aes, tmp_path):
    with pytest.raises(ValueError, match="not 5"):
        encrypt(aes, tmp_path, b"x", b"short", COUNTER)
    with pytest.raises(ValueError, match="not 12"):
        encrypt(aes, tmp_path, b"x", bytes(16), COUNTER[:12])
    with pytest.raises(ValueError, match="multiple of 16"):
        encrypt(aes, tmp_path, b"x", bytes(16), COUNTER, 100)


def test_the_example_encrypts_on_a_cluster_from_a_client_without_a_gpu(cluster, client, tmp_path):
    source, target, key_file = (tmp_path / name for name in ("plain", "cipher", "key"))
    source.write_bytes(data := noise(10_001))
    key_file.write_bytes(key := os.urandom(32))
    arguments = source, target, key_file, cluster.address
    output = example("encrypt_file.py", *arguments, CUDA_VISIBLE_DEVICES="")
    assert f"'a': '{cluster.device}'" in output
    assert "not authenticated" in output
    written = target.read_bytes()
    assert reference(key, written[:16], written[16:]) == data


def test_the_example_shares_a_cache(cluster, client):
    assert example("pool_cache.py", cluster.address, CUDA_VISIBLE_DEVICES="").splitlines() == [
        "The first server found 0 blocks, and computed 32",
        "The second server found 32 blocks, and computed 4",
    ]
