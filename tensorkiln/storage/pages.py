"""A remote file that never changes, read in pages, since a request costs as much as many bytes."""

from functools import lru_cache

from tensorkiln.storage.copies import LocalCopies
from tensorkiln.storage.interface import Bytes, File

_PAGE_BYTES, _PAGES_KEPT = 256 << 10, 1024
_SEQUENTIAL_BYTES = 16 << 20


class PagedFile:
    def __init__(self, file: File, url: str, copies: LocalCopies | None = None) -> None:
        self.file, self.url, self.copies = file, url, copies

    def read(self, offset: int, count: int) -> bytearray:
        first, skipped = divmod(offset, _PAGE_BYTES)
        numbers = range(first, -(-(offset + count) // _PAGE_BYTES))
        if len(numbers) == 1:
            return bytearray(_page(self, first)[skipped : skipped + count])
        if len(numbers) > 2:
            return bytearray(self.part(offset, count))
        return bytearray().join(_page(self, one) for one in numbers)[skipped : skipped + count]

    def read_into(self, offset: int, buffer: memoryview) -> int:
        data = self.read(offset, len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def whole(self) -> Bytes:
        return self.file.whole()

    def part(self, offset: int, count: int) -> Bytes:
        key = f"{self.url} {offset} {count}"
        if self.copies and (found := self.copies.get(key)) is not None:
            return found
        data = self.file.part(offset, count)
        if self.copies:
            self.copies.put(key, data)
        return data


@lru_cache(_PAGES_KEPT)
def _page(file: PagedFile, number: int) -> Bytes:
    return file.part(number * _PAGE_BYTES, _PAGE_BYTES)


class SequentialFile(PagedFile):
    """For one pass from start to end. It holds one large page."""

    def __init__(self, file: File) -> None:
        super().__init__(file, "")
        self._start, self._held = 0, bytearray()

    def read(self, offset: int, count: int) -> bytearray:
        if not self._start <= offset <= self._start + len(self._held) - count:
            self._start, self._held = offset, self.file.read(offset, max(count, _SEQUENTIAL_BYTES))
        return self._held[offset - self._start : offset - self._start + count]
