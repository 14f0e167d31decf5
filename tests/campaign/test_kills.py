"""`kill -9` at random moments of writes, checkpoints and cache fills leaves every object whole."""

import json
import subprocess
from collections import Counter

import pytest

from tests import support

# How many kills land inside each victim's calls in the long run.
KILLS = {
    "Write": 100,
    "NamedWrite": 80,
    "File": 60,
    "Copy": 40,
    "BounceWrite": 25,
    "CufileWrite": 25,
    "BucketWrite": 20,
    "Checkpoint": 80,
    "ShardedCheckpoint": 150,
    "BackgroundCheckpoint": 170,
    "ModelSave": 200,
    "CacheFill": 150,
    "TensorPut": 100,
}
PROGRAM = """
    import json, sys
    import gds_store.formats.tensors.load, gds_store.formats.save
    import gds_store.cache.arrays.tensor_cache, gds_store.cache.tiers.disk
    from tests.campaign import killer
    killer.main(*json.loads(sys.argv[1]))
"""


@pytest.mark.parametrize("victim", KILLS)
def test_a_kill_leaves_the_old_object_or_the_new(victim, request, tmp_path, long, seed, tally):
    (folder := tmp_path / "store").mkdir()
    place = [str(folder)]
    if victim == "BucketWrite":
        place = [(s3 := request.getfixturevalue("s3")).url, s3.options]
    elif victim == "BounceWrite":
        request.getfixturevalue("cupy")
    elif victim == "CufileWrite":
        request.getfixturevalue("gds")
    kills = KILLS[victim] if long else KILLS[victim] // 20
    command = support.python_command(PROGRAM, json.dumps([victim, kills, seed, *place]))
    ran = subprocess.run(command, cwd=support.REPOSITORY, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr

    counts = Counter(json.loads(ran.stdout))
    assert counts["inside"] >= kills, counts
    tally("kills: inside a call", counts["inside"])
    tally(f"kills: inside a call, of {victim}", counts["inside"])
    tally("kills: inside a call, that left a draft or shards to be swept", counts["littered"])
    tally("kills: between two calls, not counted above", counts["between"])
    if victim != "CacheFill":  # Its origin has the new version from the start.
        tally("kills: inside a write, before its commit", counts["old"])
        tally("kills: inside a write, after its commit", counts["inside"] - counts["old"])
        assert counts["old"], "no kill came before a commit"
