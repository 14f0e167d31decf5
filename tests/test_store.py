import pickle

import pytest

import gds_store as gs
from tests.support import python


@pytest.mark.parametrize(
    "spell",
    [lambda p: p, str, lambda p: f"{p}/", lambda p: p.as_uri(), lambda p: "fs" + p.as_uri()[4:]],
)
def test_ways_to_name_a_root(tmp_path, spell):
    root = tmp_path / "new #1 100%"
    gs.Store(spell(root)).write("f", b"x")
    assert (root / "f").read_bytes() == b"x"


def test_the_root_may_be_an_option(tmp_path):
    gs.Store("fs://", options={"root": tmp_path}).write("f", b"x")
    assert (tmp_path / "f").read_bytes() == b"x"


def test_a_relative_root_stays_where_it_was(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store = gs.Store("data")
    monkeypatch.chdir("/")
    store.write("f", b"x")
    assert (tmp_path / "data/f").read_bytes() == b"x"


def test_a_tilde_is_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    gs.Store("~/data").write("f", b"x")
    assert (tmp_path / "data/f").read_bytes() == b"x"


def test_each_memory_store_is_its_own():
    gs.Store("memory://").write("f", b"x")
    assert not gs.Store("memory://").exists("f")


@pytest.mark.parametrize(("url", "options"), [("memory://a/b", {}), ("memory://", {"root": "/a"})])
def test_a_named_memory_store_works_and_says_that_it_is_not_shared(url, options):
    with pytest.warns(UserWarning, match="new, empty store") as caught:
        store = gs.Store(url, options=options, device="cpu")
    assert caught[0].filename == __file__
    store.write("f", b"x")
    assert store.read("f").tobytes() == b"x"


@pytest.mark.parametrize(
    ("url", "options", "error", "message"),
    [
        ("", {}, gs.InvalidPath, "root is empty"),
        ("a\0", {}, gs.InvalidPath, "NUL"),
        ("file://host/a", {}, gs.InvalidPath, "host"),
        (b".", {}, TypeError, "not bytes"),
        ("odd://me:secret@host", {}, gs.Unsupported, "scheme 'odd'"),
        (".", {"options": {"rot": "secret"}}, ValueError, "no option 'rot'"),
        (".", {"options": {"root": "/"}}, ValueError, "twice"),
        (".", {"gds": True}, ValueError, "gds must be one of 'auto', 'never', 'require'"),
        (".", {"page_cache": "direct"}, ValueError, "page_cache must be"),
        (".", {"framework": "tensorflow"}, ValueError, "framework must be"),
        (".", {"threads": 0}, ValueError, "threads must be at least 1"),
        (".", {"staging_bytes": 1e6}, TypeError, "integer"),
        (".", {"on_transfer": []}, TypeError, "callable"),
        (".", {"layers": [repr]}, TypeError, "must return a service"),
    ],
)
def test_bad_arguments_are_named(url, options, error, message):
    with pytest.raises(error, match=message) as caught:
        gs.Store(url, **options)
    assert "secret" not in str(caught.value)


def test_a_closed_store_refuses_calls():
    with gs.Store("memory://", device="cpu") as store:
        assert repr(store) == "Store('memory://', device='cpu')"
    store.close()
    with pytest.raises(ValueError, match="closed"):
        store.exists("f")


def test_the_callbacks_errors_stay_its_own():
    def fail(transfer):
        raise ConnectionError("the exporter is down")

    store = gs.Store("memory://", on_transfer=fail)
    with pytest.raises(ConnectionError):
        store.write("f", b"x")
    assert store.exists("f")


def test_unpickling_decides_on_the_device_afresh(cupy, tmp_path):
    store = gs.Store(tmp_path)
    store.write("f", b"x")
    assert isinstance(store.read("f"), cupy.ndarray)
    code = "import pickle, sys; print(type(pickle.loads(bytes.fromhex(sys.argv[1])).read('f')))"
    assert "numpy" in python(code, pickle.dumps(store).hex(), CUDA_VISIBLE_DEVICES="")


def test_a_write_works_while_the_interpreter_exits(tmp_path):
    code = """
        import atexit, sys, gds_store
        atexit.register(gds_store.Store(sys.argv[1]).write, "f", bytes(9 << 20))
    """
    python(code, tmp_path)
    assert (tmp_path / "f").stat().st_size == 9 << 20


@pytest.mark.parametrize("name", ["NotFound", "OutOfRange", "GdsUnavailable", "Unsupported"])
def test_errors_pickle_whole(name):
    error = getattr(gs, name)("it broke", fix="Mend it.", operation="read", path="f", errno=5)
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), copy.errno) == (type(error), "read 'f': it broke. Mend it.", 5)
