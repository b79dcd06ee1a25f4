"""Tables in host memory for workers that spend their steps waiting for a GPU."""

from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import NamedTuple

from slotrain.pserver.config import StoreConfig
from slotrain.pserver.embedded import EmbeddedParameters
from slotrain.pserver.store import Pending, Pull, Push, Receipt, Store


class OverlappingParameters(EmbeddedParameters):
    """In async mode exchanges run in the background. A sync pull must follow its step's push."""

    def __init__(self, config: StoreConfig) -> None:
        super().__init__(config)
        # One each, since a push may wait for another worker's.
        self._threads = ThreadPoolExecutor(config.workers, "slotrain-exchange")

    def connect(self) -> Store:
        store = super().connect()
        return _BackgroundStore(store, self._threads) if self.config.mode == "async" else store

    def close(self) -> None:
        self.abort("the parameters were closed")
        self._threads.shutdown()
        super().close()


class _Running(NamedTuple):
    receipt: Future[Receipt]

    def wait(self) -> Receipt:
        return self.receipt.result()


class _BackgroundStore:
    overlaps = True

    def __init__(self, store: Store, threads: Executor) -> None:
        self._store, self._threads = store, threads

    def exchange(self, push: Push | None, pull: Pull | None) -> Pending:
        return _Running(self._threads.submit(lambda: self._store.exchange(push, pull).wait()))

    def close(self) -> None:
        self._store.close()
