"""How the operations choose their arguments, and how a store is held to the model."""

import os
import random
import sys
from contextlib import ExitStack, suppress
from itertools import pairwise

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

import gds_store as gs
from tests import support
from tests.campaign.model import Model, Refused, Unspecified
from tests.support import MIB, noise

NAMES = (
    "a",
    "b",
    "a.b",
    "a b",
    ".a",
    "é✓",
    "%41",
    "a?b=c",
    "#",
    "*",
    "[a]",
    "a+&",
    "a\\b",
    "a:'\"",
)
SIZES = (0, 1, 511, 4095, 4096, 4097, 65536, 65537, 200_001)
LARGE_SIZES = (MIB - 1, MIB, MIB + 1, 2 * MIB + 4097)
MULTIPART_BYTES = 9 * MIB + 1


def operation(method):
    """A rule, which draws one number and makes its many small choices from that."""

    def step(self, number):
        self.steps += 1
        self.random = random.Random(f"{self.seed} {self.steps} {number}")
        with suppress(Unspecified):
            if len(self.model.files) < 2:  # Or most operations would only be refused.
                self.write_one()
        with suppress(Unspecified):
            method(self)

    step.__name__ = method.__name__
    return rule(number=st.integers(0, 2**32))(step)


class Machine(RuleBasedStateMachine):
    def __init__(self, new_subject, tally, salt):
        super().__init__()
        self.salt = salt  # Hypothesis begins with the same simple draws under any seed.
        self.new_subject, self.tally = new_subject, tally
        self.stack, self.readers, self.steps, self.subject = ExitStack(), [], 0, None

    @initialize(seed=st.integers(0, 2**32), trusting=st.booleans())
    def start(self, seed, trusting):
        self.seed = f"{self.salt} {seed}"
        self.random = random.Random(self.seed)
        self.subject = subject = self.stack.enter_context(self.new_subject(1e6 * trusting or None))
        self.trusting = trusting and subject.cache
        self.model = Model(bucket=subject.service in ("s3", "s3fs", "http"))
        # SeaweedFS takes a backslash for a slash, from any client.
        names = [name for name in NAMES if "\\" not in name or "s3" not in subject.service]
        self.names = ["a", *self.random.sample(names, 4)]
        self.directories = getattr(subject.face, "directories", True) and subject.service != "http"
        for _ in range(3):
            self.put()

    def teardown(self):
        with self.stack:
            for reader in self.readers:
                reader.file.close()
            if self.subject and not sys.exception():
                found = self.subject.backend.contents()
                assert found.keys() == self.model.files.keys(), (
                    sorted(found),
                    sorted(self.model.files),
                )
                assert [path for path in found if found[path] != self.model.files[path]] == []
                routes = {transfer.route for transfer in self.subject.transfers}
                assert routes <= {
                    self.subject.route,
                    "host",
                    *["device"] * bool(self.subject.cache),
                }
                self.tally("model: sequences")

    def chance(self, share):
        return self.random.random() < share

    def path(self, known=0.85):
        """Mostly a file, at times a directory, and otherwise any path of a few names."""
        among = self.model.files if self.chance(0.9) else self.model.directories - {""}
        if among and self.chance(known):
            return self.random.choice(sorted(among))
        folder = self.random.choice([d for d in sorted(self.model.directories) if len(d) < 30])
        names = self.random.choices(self.names, k=self.random.choice((1, 1, 2)))
        return "/".join([folder, *names]).removeprefix("/")

    def payload(self):
        sizes = LARGE_SIZES if self.chance(0.12) else (*SIZES, self.random.randrange(20_000))
        size = MULTIPART_BYTES if self.chance(0.004) else self.random.choice(sizes)
        return noise(size, self.random.getrandbits(32))

    def span(self, size, stray=0.08):
        """An offset and a size, which at times pass the end."""
        ends = (0, size, self.random.randint(0, size), self.random.randint(0, size) & -4096)
        start, end = sorted(self.random.choices(ends, k=2))
        return start, size - start + 1 if self.chance(stray) else end - start

    def ranges(self, size):
        count = self.random.choice((0, 1, 2, 5, 60 if self.subject.native else 9))
        most = self.random.choice((1, 5000, size if count < 9 else 100))
        offsets = [self.random.randint(0, size) for _ in range(count)]
        sizes = [self.random.randint(0, min(most, size - offset)) for offset in offsets]
        if count and self.chance(0.08):
            sizes[-1] = size - offsets[-1] + 1
        return offsets, sizes

    def buffers(self, payload, on_host=False):
        """One array or a list, at odd addresses, some of them on the host whatever the route."""
        cuts = sorted(self.random.choices(range(len(payload) + 1), k=self.random.choice((0, 0, 3))))
        arrays = []
        for start, end in pairwise([0, *cuts, len(payload)]):
            memory = (
                support.HostMemory()
                if on_host or (cuts and self.chance(0.3))
                else self.subject.memory
            )
            arrays.append(memory.of(payload[start:end], self.random.choice((0, 0, 1, 512))))
        return arrays if cuts else arrays[0]

    def data(self, payload, appending=False):
        """Under gds="require" device memory goes only to fixed places in a local file."""
        subject = self.subject
        on_host = subject.route == "cufile" and (appending or subject.service != "fs")
        return self.buffers(payload, on_host)

    def face(self, verb):
        subject = self.subject
        if not subject.native:
            modes = subject.face.modes
            if verb in subject.lacking or not (verb in modes or hasattr(subject.face, verb)):
                raise Unspecified
        return subject.aio if subject.native and self.chance(0.3) else subject.face

    def check(self, verb, expect, act):
        """`act(face)` must give what `expect()` gives, or be refused as that is."""
        face = self.face(verb)
        try:
            if verb in self.subject.lacking:
                raise Refused(gs.Unsupported)
            expected = expect()
        except Refused as refused:
            kinds = refused.args if self.subject.native else (gs.StoreError, *face.errors)
            with pytest.raises((*kinds, *[gs.NotFound] * (self.subject.service == "http"))):
                act(face)
            self.tally("model: operations")
            self.tally("model: operations rightly refused")
            return False
        same = act(face) == expected  # pytest would take minutes to spell out a difference.
        assert same, f"{verb} disagrees with the model"
        self.tally("model: operations")
        return True

    def change(self, verb, expect, act):
        return self.check(verb, expect, lambda face: (act(face), None)[1])

    def content(self, path):
        if self.subject.service == "http" and path in self.model.directories:
            raise Unspecified
        return self.model.read(path)

    def cut(self, payload, offsets, sizes):
        beyond = any(at + n > len(payload) for at, n in zip(offsets, sizes, strict=True))
        if beyond and not getattr(self.subject.face, "clamps", False):
            raise Refused(gs.OutOfRange)
        return support.packed(payload, offsets, sizes)

    def size(self, path):
        return len(self.model.files.get(path, b""))

    def put(self):
        path, payload = self.path(0.3), self.payload()
        with suppress(Refused, Unspecified):
            self.model.write(path, payload)
            if isinstance(backend := self.subject.backend, support.Folder):
                backend.put("new", payload)
                (backend.root / path).parent.mkdir(parents=True, exist_ok=True)
                os.replace(backend.root / "new", backend.root / path)
            else:
                backend.put(path, payload)
