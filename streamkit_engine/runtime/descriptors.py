"""The process's limit on open files, which is often 1,024 and must be raised for thousands of sockets."""

import sys
from contextlib import suppress

# macOS refuses more than 10,240, whatever its hard limit says.
_MOST = 10240 if sys.platform == "darwin" else 65536

if sys.platform == "win32":

    def descriptor_limits() -> tuple[int, int]:
        return 512, 512  # all that select() takes

    def raise_descriptor_limit() -> None:
        pass

else:
    import resource

    def descriptor_limits() -> tuple[int, int]:
        """The limit as it is, and as `raise_descriptor_limit` would make it."""
        soft, hard = (2**20 if each < 0 else each for each in resource.getrlimit(resource.RLIMIT_NOFILE))
        return soft, max(soft, min(hard, _MOST))

    def raise_descriptor_limit() -> None:
        """This affects the whole process and its children, so call it only when the sockets are needed."""
        present, highest = descriptor_limits()
        if present < highest:
            with suppress(ValueError, OSError):
                _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
                resource.setrlimit(resource.RLIMIT_NOFILE, (highest, hard))
