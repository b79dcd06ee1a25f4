"""Keeps the workers on the newest model that is whole and sound."""

import logging
import threading
import time
from pathlib import Path
from typing import NamedTuple

from slotrain._storage import Folder
from slotrain.errors import InputError, SlotrainError
from slotrain.trainer.server.fleet import Fleet, NoWorkerError, Version
from slotrain.trainer.server.mirror import Mirror
from slotrain.trainer.server.tally import Tally
from slotrain.trainer.server.updates import Offer, Stamp, Update

log = logging.getLogger(__name__)

_POLL_S, _URL_POLL_S = 0.1, 1.0
#: A refusal may have been for want of memory or of a permission. The wait doubles each time.
_RETRY_S = 30.0


class _Refusal(NamedTuple):
    """An update is tried again as soon as its files or its base change, or else at `due`."""

    update: Update
    files: dict[str, Stamp]
    base: Update | None
    wait_s: float
    due: float


class Following:
    def __init__(
        self, place: Folder, fleet: Fleet, tally: Tally, scratch: Path, stopping: threading.Event
    ) -> None:
        self._place, self._fleet, self._tally = place, fleet, tally
        self._scratch, self._stopping = scratch, stopping
        #: The full model and the deltas in use.
        self._chain: list[Update] = []
        self._mirror = Mirror(scratch, stopping)
        self._refusals: dict[str, _Refusal] = {}
        self._notice = ""

    def run(self) -> None:
        """Until the server stops. It raises only where there is no model, and none will come."""
        while not self._stopping.is_set():
            try:
                self._look()
                self._tell("" if self._chain else f"waiting for a model in {self._place}")
            except NoWorkerError:
                pass
            except (SlotrainError, OSError) as error:
                if not self._chain and isinstance(error, InputError):
                    raise
                self._tell(f"cannot look for updates: {error}")
            self._stopping.wait(_POLL_S if self._place.is_local else _URL_POLL_S)

    def _tell(self, notice: str) -> None:
        if notice and notice != self._notice and not self._stopping.is_set():
            log.warning("%s", notice)
        self._notice = notice

    def _look(self) -> None:
        offer, tip = Offer(self._place), self._chain[-1] if self._chain else None
        for start in offer.starts(after=tip if tip and tip.is_there() else None):
            if self._is_held_off(start, None):
                continue
            updates = [start, *self._deltas(offer, start)]
            # What is left of the chain in use, as while a run is cleared away, is no news.
            if set(updates) <= set(self._chain) or self._start_anew(updates):
                break
        if self._chain and (deltas := self._deltas(offer, self._chain[-1])):
            self._advance(self._chain, self._fleet.version, deltas, self._mirror)

    def _deltas(self, offer: Offer, base: Update) -> list[Update]:
        deltas = []
        for delta in offer.deltas(base):
            if self._is_held_off(delta, base):
                break
            deltas.append(base := delta)
        return deltas

    def _start_anew(self, updates: list[Update]) -> bool:
        mirror = Mirror(self._scratch, self._stopping)
        try:
            return self._leap(updates, mirror) or self._advance([], None, updates, mirror)
        finally:
            if mirror is not self._mirror:
                mirror.remove()

    def _leap(self, updates: list[Update], mirror: Mirror) -> bool:
        """Open the last delta with all that it builds on, which is quicker than one by one."""
        if len(updates) == 1:
            return False
        try:
            version = self._prepare(updates[-1], None, mirror)
        except InputError:
            return False
        self._switch(updates, version, mirror)
        return True

    def _advance(
        self, chain: list[Update], version: Version | None, updates: list[Update], mirror: Mirror
    ) -> bool:
        """Go from the end of a chain through as many of the updates as are sound."""
        taken = list(chain)
        for update in updates:
            files = update.files()
            try:
                version = self._prepare(update, version, mirror)
            except InputError as error:
                if not self._chain and update.number < 0:
                    raise
                self._refuse(update, files, taken[-1] if taken else None, error)
                break
            taken.append(update)
        if version and taken != chain:
            self._switch(taken, version, mirror)
        return taken != chain

    def _prepare(self, update: Update, base: Version | None, mirror: Mirror) -> Version:
        try:
            return self._fleet.prepare(mirror.local(update.folder), update.written, base)
        except (InputError, OSError) as error:
            raise InputError(mirror.in_bucket(str(error), update.folder)) from None

    def _switch(self, chain: list[Update], version: Version, mirror: Mirror) -> None:
        self._fleet.switch(version)
        if self._chain:
            self._tally.add("updates")
        if mirror is not self._mirror:
            self._mirror.remove()
        self._chain, self._mirror = chain, mirror
        log.info("serving %s, of step %s", chain[-1].folder, f"{version.steps:,}")

    def _is_held_off(self, update: Update, base: Update | None) -> bool:
        refusal = self._refusals.get(update.place)
        if not refusal or time.monotonic() >= refusal.due:
            return False
        return (refusal.update, refusal.base, refusal.files) == (update, base, update.files())

    def _refuse(
        self, update: Update, files: dict[str, Stamp], base: Update | None, cause: InputError
    ) -> None:
        earlier = self._refusals.get(update.place)
        wait_s, now = _RETRY_S, time.monotonic()
        if earlier and earlier.update == update:
            wait_s = earlier.wait_s * (2 if now >= earlier.due else 1)
        else:
            self._tally.add("refused_updates")
            log.warning("%s is refused: %s", update.folder, cause)
        self._refusals[update.place] = _Refusal(update, files, base, wait_s, now + wait_s)
