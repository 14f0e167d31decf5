"""Two epochs over the shards in a bucket, of which only the first fetches anything.

python examples/second_epoch.py s3://bucket/shards /nvme/cache [OPTION=VALUE ...]
"""

import sys
import time

import gds_store as gs

url, folder, *settings = sys.argv[1:]
options = dict(setting.split("=", 1) for setting in settings)

cache = gs.layers.Cache(host_bytes=1 << 30, disk=folder, disk_bytes=20 << 30, ttl_seconds=3600)
store = gs.Store(url, options=options, layers=[cache])
shards = sorted(entry.path for entry in store.list(recursive=True) if not entry.metadata.is_dir)

for epoch in (1, 2):
    started, before = time.perf_counter(), cache.stats().fetched_bytes
    nbytes = sum(store.read(shard).nbytes for shard in shards)  # on the GPU, if there is one
    seconds, fetched = time.perf_counter() - started, cache.stats().fetched_bytes - before
    print(f"epoch {epoch}: read {nbytes} bytes in {seconds:.2f} s, and fetched {fetched} bytes")
