import asyncio
import pickle
from contextlib import suppress

import pytest

import gds_store as gs
from gds_store.layers import Layer, Metrics, Retry, metrics
from gds_store.services import retry
from tests.support import MIB, noise


class Failing(Layer):
    def __init__(self, operation, error, times):
        self.operation, self.error, self.times, self.calls = operation, error, times, 0

    def around(self, call, proceed):
        if call.operation == self.operation:
            self.calls += 1
            if self.calls <= self.times:
                raise self.error
        return proceed()


@pytest.fixture
def pauses(monkeypatch):
    monkeypatch.setattr(retry, "_sleep", (taken := []).append)
    return taken


def test_pauses_double_up_to_a_limit_with_jitter(pauses):
    store = gs.Store("memory://", layers=[Failing("stat", TimeoutError, 9), Retry(attempts=10)])
    assert not store.exists("f")
    ceilings = [min(0.2 * 2**n, 10) for n in range(9)]
    assert all(top / 2 <= pause < top for pause, top in zip(pauses, ceilings, strict=True))
    assert len(set(pauses[-3:])) == 3


@pytest.mark.parametrize(
    ("operation", "error"),
    [
        ("create", PermissionError),
        ("create", OSError),
        ("write", ConnectionError),
        ("commit", TimeoutError),
    ],
)
def test_lasting_faults_and_steps_of_a_write_are_not_retried(pauses, operation, error):
    store = gs.Store("memory://", layers=[failing := Failing(operation, error, 1), Retry()])
    with pytest.raises(error) as caught:
        store.write("f", b"x")
    assert isinstance(caught.value, gs.StoreError)
    assert (failing.calls, store.exists("f")) == (1, False)


def test_a_cancellation_ends_the_retrying():
    failing = Failing("stat", ConnectionError, 99)
    store = gs.Store("memory://", layers=[failing, Retry(attempts=99)])
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(store.aio.stat("f"), 0.05))
    assert failing.calls < 5


@pytest.mark.parametrize(
    "options", [{"attempts": 0}, {"timeout_seconds": 0}, {"timeout_seconds": float("nan")}]
)
def test_senseless_limits_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Retry(**options)


@pytest.mark.parametrize(
    "name", ["fs-host", "direct-bounce", "fs-cufile", "s3-host", "memory-bounce"]
)
def test_metrics_count_every_byte_on_every_route(make_setup, name):
    setup, exported = make_setup(*name.split("-")), []
    layer = Metrics(on_call=lambda *event: exported.append(event))
    store, payload = setup.open_store(layers=[layer]), noise(9 * MIB)
    assert store.write("f", setup.memory.of(payload)).route == setup.route
    assert setup.memory.to_bytes(store.read("f")) == payload
    with pytest.raises(gs.NotFound):
        store.read("gone")

    totals = layer.snapshot()
    assert (totals["read"].nbytes, totals["write"].nbytes) == (9 * MIB, 9 * MIB)
    assert (totals["open"][:2], totals["commit"][:2]) == ((2, 1), (1, 0))
    assert len(exported) == sum(total.calls for total in totals.values())
    call, _, error = exported[-1]
    assert (call, isinstance(error, FileNotFoundError)) == (("open", "gone", 0), True)


@pytest.fixture
def small_files(tmp_path, monkeypatch):
    """Files "0" to "2", of as many hundred bytes, which no plan may read."""
    for number in range(3):
        (tmp_path / str(number)).write_bytes(noise(100 * number))
    monkeypatch.delattr("gds_store.core.move")
    return tmp_path


def test_a_layer_sees_short_reads_and_leaves_them_short(small_files, monkeypatch):
    calls = []
    layers = [Retry(), Metrics(on_call=lambda call, *_: calls.append(call))]
    store = gs.Store(small_files, layers=layers, device="cpu")
    assert store.read("2", offset=50).tobytes() == noise(200)[50:]
    assert calls == [("open", "2", 0), ("read", "2", 150), ("verify", "2", 0)]
    calls.clear()
    monkeypatch.delattr(gs.layers.layer.Layered, "open_or_read")  # They go as one batch.
    assert [array.tobytes() for array in store.read_many(["0", "1"])] == [b"", noise(100)]
    assert calls == [
        *[("open", "0", 0), ("verify", "0", 0)],
        *[("open", "1", 0), ("read", "1", 100), ("verify", "1", 0)],
    ]


@pytest.mark.parametrize("operation", ["open", "read", "verify"])
def test_a_layer_refuses_and_retries_short_reads(small_files, pauses, operation):
    store = gs.Store(small_files, layers=[Failing(operation, PermissionError, 99)], device="cpu")
    with pytest.raises(gs.PermissionDenied, match="'1'"):
        store.read_into("1", out := bytearray(100))
    assert not any(out)
    with pytest.raises(gs.PermissionDenied, match="'1'"):
        store.read_many(["1"])
    layers = [Failing(operation, ConnectionError, 3), Retry()]
    (array,) = gs.Store(small_files, layers=layers, device="cpu").read_many(["1"])
    assert (array.tobytes(), len(pauses)) == (noise(100), 3)


@pytest.mark.parametrize("base", [Layer, Retry, Metrics])
def test_a_guard_sees_each_path_of_a_read_many_before_it_is_fetched(small_files, base):
    class Guard(base):
        def around(self, call, proceed):
            assert call.operation in ("open", "read", "verify")
            if call.path == "2":
                raise LookupError("not for you")
            return super().around(call, proceed)

    fetched = set()
    layers = [Metrics(on_call=lambda call, *_: fetched.add(call.path)), Guard(), Retry()]
    store = gs.Store(small_files, layers=layers, device="cpu")
    assert store.read_many(["1"])[0].tobytes() == noise(100)
    with pytest.raises(LookupError):
        store.read_many(["1", "2"])
    assert fetched == {"1"}


def test_a_layer_that_swallows_an_error_leaves_no_wrong_bytes_in_a_cache():
    class Lenient(Layer):
        def around(self, call, proceed):
            with suppress(ConnectionError):
                return proceed()

    store = gs.Store(
        "memory://",
        device="cpu",
        layers=[
            Failing("read", ConnectionError, 1),
            gs.layers.Cache(host_bytes=MIB, ttl_seconds=60),
            Lenient(),
        ],
    )
    store.write("f", noise(1000))
    with pytest.raises(gs.StoreError, match="Lenient returned without"):
        store.read("f")
    assert store.read("f").tobytes() == noise(1000)


def test_latency_percentiles(monkeypatch):
    clock = iter([t for ms in range(1, 201) for t in (0, ms / 1000)])
    monkeypatch.setattr(metrics, "perf_counter", lambda: next(clock))
    store = gs.Store("memory://", layers=[layer := Metrics()])
    for _ in range(200):
        store.stat("")
    stat = pickle.loads(pickle.dumps(layer)).snapshot()["stat"]
    assert stat.seconds == pytest.approx(20.1)
    assert (stat.p50_seconds, stat.p99_seconds) == pytest.approx((0.1, 0.198), rel=0.05)
