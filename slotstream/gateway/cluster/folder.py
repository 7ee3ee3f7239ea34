"""The directory of several gateways on one machine: files in a folder that is theirs alone.

These gateways share their ports, so a client cannot choose one. They therefore also share their
request ids and their metrics here.
"""

import contextlib
import fcntl
import hashlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import TypeAdapter

from slotstream.gateway.cluster.directory import GATEWAY_SECONDS, GatewayRecord, ReplicaRecord

log = logging.getLogger(__name__)

_REPLICAS = TypeAdapter(list[ReplicaRecord])
_GATEWAY = TypeAdapter(GatewayRecord)


class FolderDirectory:
    """Records do not expire: the launcher withdraws a gateway as soon as it has lost it."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self._ids = (self._folder / "request-ids").open("ab")
        self._unwritable = False

    async def check(self) -> None:
        pass

    async def publish(self, records: Sequence[ReplicaRecord]) -> None:
        self._write("all.replicas", _REPLICAS.dump_json(list(records)))

    async def replicas(self) -> list[ReplicaRecord] | None:
        return next(map(_REPLICAS.validate_json, self._read("replicas").values()), None)

    async def announce(self, record: GatewayRecord, seconds: float = GATEWAY_SECONDS) -> None:
        self._write(f"{record.gateway}.gateway", _GATEWAY.dump_json(record))

    async def withdraw(self, gateway: str) -> None:
        for kind in "gateway", "metrics":
            (self._folder / f"{gateway}.{kind}").unlink(missing_ok=True)

    async def gateways(self) -> list[GatewayRecord] | None:
        return [_GATEWAY.validate_json(saved) for saved in self._read("gateway").values()]

    async def close(self) -> None:
        self._ids.close()

    def share_metrics(self, gateway: str, text: str) -> None:
        self._write(f"{gateway}.metrics", text.encode())

    def metrics(self) -> dict[str, str]:
        """Returns what each gateway has shared last, by its name."""
        return {gateway: saved.decode() for gateway, saved in self._read("metrics").items()}

    @contextlib.contextmanager
    def claim(self, request_id: str) -> Iterator[bool]:
        """Holds an id for this process. Gives False if another one holds it.

        The id's hash is the offset of a locked byte, so the kernel frees a killed gateway's ids.
        """
        offset = int.from_bytes(hashlib.blake2b(request_id.encode(), digest_size=7).digest())
        claimed = False
        with contextlib.suppress(BlockingIOError, PermissionError):
            fcntl.lockf(self._ids, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
            claimed = True
        try:
            yield claimed
        finally:
            fcntl.lockf(self._ids, fcntl.LOCK_UN, 1, offset)

    def _write(self, name: str, data: bytes) -> None:
        """Replaces a file whole. Uploads can fill the disk, and the next round makes up for it."""
        partial = self._folder / f"{name}.partial"
        try:
            partial.write_bytes(data)
            partial.replace(self._folder / name)
        except OSError as error:
            if not self._unwritable:
                log.warning("The gateways go on with what they last knew of each other: %s", error)
            self._unwritable = True
        else:
            self._unwritable = False

    def _read(self, kind: str) -> dict[str, bytes]:
        found = {}
        for path in sorted(self._folder.glob(f"*.{kind}")):
            with contextlib.suppress(FileNotFoundError):  # It has just been withdrawn.
                found[path.stem] = path.read_bytes()
        return found
