"""The stream through which HDF5 writes a file."""

import io
import os
from collections.abc import Buffer
from pathlib import Path

_MAX_PENDING_BYTES = 2**18


class OutputStream(io.FileIO):
    """A new file that joins consecutive small writes, and stores a write error instead of raising it.

    HDF5 seeks before each write, which would make `io.BufferedRandom` flush. It cannot close a file after a failed
    write, and may crash.
    """

    error: OSError | None = None

    def __init__(self, path: Path) -> None:
        self._position, self._pending_stop, self._pending = 0, 0, bytearray()
        super().__init__(path, "w+")

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence != os.SEEK_SET:
            self.flush()
            offset += self._position if whence == os.SEEK_CUR else os.fstat(self.fileno()).st_size
        self._position = offset
        return offset

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Buffer) -> int:
        self.flush()
        self._position += (size := os.preadv(self.fileno(), [buffer], self._position))
        return size

    def write(self, data: Buffer) -> int:
        size = (view := memoryview(data)).nbytes
        if self._position != self._pending_stop or len(self._pending) + size > _MAX_PENDING_BYTES:
            self.flush()
        if size > _MAX_PENDING_BYTES:
            self._write_at(view.cast("B"), self._position)
        else:
            self._pending += view
        self._position = self._pending_stop = self._position + size
        return size

    def flush(self) -> None:
        if pending := self._pending:
            self._pending = bytearray()
            self._write_at(memoryview(pending), self._pending_stop - len(pending))

    def truncate(self, size: int | None = None) -> int:
        self.flush()
        size = self._position if size is None else size
        try:
            super().truncate(size)
        except OSError as error:
            self.error = self.error or error
        return size

    def _write_at(self, content: memoryview, offset: int) -> None:
        try:
            while content and not self.error:
                size = os.pwrite(self.fileno(), content, offset)
                content, offset = content[size:], offset + size
        except OSError as error:
            self.error = error
