"""OpenDAL's lister may be touched, and dropped, only by the thread that made it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from itertools import islice
from queue import SimpleQueue
from typing import Any

from gds_store.services.opendal import forks

_PAGE_ENTRIES = 1000


def on_own_thread(
    start: Callable[[], Any], call: Callable[[Callable[[], Any]], Any]
) -> Iterator[Any]:
    """The entries of the lister that `start` makes, for any thread. `call` makes each call."""
    wanted: SimpleQueue[bool] = SimpleQueue()
    pages: SimpleQueue[list[Any] | BaseException] = SimpleQueue()

    def serve() -> None:
        lister = None
        try:
            lister = call(lambda: iter(start()))
            while wanted.get():
                pages.put(call(lambda: list(islice(lister or (), _PAGE_ENTRIES))))
        except BaseException as error:
            pages.put(error)
        finally:
            lister = None  # An error's traceback would take it along to another thread.

    threading.Thread(target=serve, name="gds-store-list", daemon=True).start()
    try:
        while True:
            forks.check()
            wanted.put(True)
            if isinstance(page := pages.get(), BaseException):
                raise page
            yield from page
            if len(page) < _PAGE_ENTRIES:
                return
    finally:
        wanted.put(False)
