"""Keep the exact total of a growing log of int64 records, even through `kill -9`.

    python examples/follow_log.py LOG STATE [RECORDS]

The total and the offset are replaced together, so no record is missed or counted twice. It ends
after so many RECORDS, or else never.
"""

import json
import sys
from pathlib import Path

import gds_store as gs

log, path = sys.argv[1], Path(sys.argv[2])
end = 8 * int(sys.argv[3]) if len(sys.argv) > 3 else float("inf")
store = gs.Store(path.parent)
state = json.loads(path.read_text()) if path.exists() else {"offset": 0, "total": 0}

chunks = iter(gs.Flow.from_chunks(log, record_bytes=8, offset=state["offset"], follow=True))
while state["offset"] < end:
    chunk = next(chunks)
    state["total"] += int(chunk.view("int64").sum())
    state["offset"] += chunk.nbytes
    store.write(path.name, json.dumps(state).encode())  # whole or not at all, and durable
print(state["total"])
