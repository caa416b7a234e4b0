"""`--max-concurrent-requests`, counted over all the front ends."""

import os


class SharedPlaces:
    """A semaphore in a file descriptor, which child processes can inherit."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    @classmethod
    def create(cls, count: int) -> "SharedPlaces":
        return cls(os.eventfd(min(count, 2**32 - 1), os.EFD_SEMAPHORE | os.EFD_NONBLOCK | os.EFD_CLOEXEC))

    def acquire(self, blocking: bool) -> bool:
        assert not blocking
        try:
            return bool(os.eventfd_read(self.descriptor))
        except BlockingIOError:
            return False

    def release(self) -> None:
        os.eventfd_write(self.descriptor, 1)
