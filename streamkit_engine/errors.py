"""Every exception that streamkit raises.

StreamkitError
├── ConfigError            a bad argument, setting or input file (also a ValueError)
├── JournalError           the journal cannot be opened, read or written
│   └── TakenOver          another process now owns the stream
└── StreamError            one stream failed
    ├── ConnectionLost     the connection broke
    │   └── ConnectFailed  it was never made
    ├── Truncated          the reply ended before the provider said it had finished
    ├── StreamTimeout      one of the `Timeouts` ran out
    ├── ProtocolError      the reply is not what the format promises
    ├── TooLarge           an event or a reply is over its size limit
    ├── UnknownFinishReason  the reply ended in a word that is not known to mean success
    ├── Unfinished         the provider stopped part way, and the rest must be asked for
    ├── ProviderError      the provider said no
    │   ├── RateLimited    429, or overloaded
    │   ├── AuthFailed     a bad key
    │   └── QuotaSpent     no credit left
    ├── Unavailable        the endpoint stayed out of reach
    ├── BudgetExceeded     a token budget ran out
    ├── SourceError        a user's source broke the rules for sources
    ├── InvalidOutput      an agent gave no valid answer of its `output_type`
    └── Aborted            `result()` of an aborted stream
"""


class StreamkitError(Exception):
    """The base of all our errors."""


class ConfigError(StreamkitError, ValueError):
    """A bad argument, setting or input file."""


class JournalError(StreamkitError):
    """The journal cannot be opened, read or written."""


class TakenOver(JournalError):
    """Another process now owns the stream, so this one has stopped it."""


class StreamError(StreamkitError):
    """One stream failed.

    Where the provider gave them, `status` is the HTTP status, `code` its name for the failure, `param` the
    parameter that it refused, and `retry_after` the seconds that it asks us to wait.
    """

    retryable = False
    """Another attempt may succeed."""
    fatal = False
    """Every other request of the job would fail in the same way."""

    def __init__(
        self,
        message: str,
        *,
        status: int | None = None,
        code: str | None = None,
        retryable: bool | None = None,
        retry_after: float | None = None,
        fatal: bool | None = None,
        param: str | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param
        self.retry_after = retry_after
        if retryable is not None:
            self.retryable = retryable
        if fatal is not None:
            self.fatal = fatal

    @property
    def message(self) -> str:
        """What went wrong, in the provider's own words where it gave any."""
        return str(self.args[0])


class ConnectionLost(StreamError):
    """The connection broke."""

    retryable = True


class ConnectFailed(ConnectionLost):
    """No connection could be made."""


class Truncated(StreamError):
    """The reply ended before the provider said it had finished."""

    retryable = True


class StreamTimeout(StreamError):
    """A time limit ran out. `code` names it: `first_chunk`, `idle` or `total`."""

    retryable = True


class ProtocolError(StreamError):
    """The reply is not what the format promises."""

    retryable = True


class TooLarge(StreamError):
    """An event or a reply is over its size limit. With the `code` `max_tokens`, the output ran away."""


class UnknownFinishReason(StreamError):
    """The reply ended in a word that is not known to mean success. `code` is the word.

    All of the reply has come and its text is kept, but no tool is run. `finish_reasons=` accepts the word.
    """


class Unfinished(StreamError):
    """The provider stopped part way, and the rest must be asked for with the decoder's `checkpoint`."""


class ProviderError(StreamError):
    """The provider refused the request, or reported a failure inside the stream."""

    retryable = True

    def __str__(self) -> str:
        return f"HTTP {self.status}: {self.message}" if self.status else self.message


class RateLimited(ProviderError):
    """The provider asks for fewer requests: a 429, or an overload."""


class AuthFailed(ProviderError):
    """The provider does not accept the key."""

    retryable = False
    fatal = True


class QuotaSpent(ProviderError):
    """The account has no credit or quota left."""

    retryable = False
    fatal = True


class Unavailable(StreamError):
    """The endpoint has never answered, or stayed out of reach for too long."""

    fatal = True


class BudgetExceeded(StreamError):
    """A token budget ran out. `code` is `stream` or `job`."""


class SourceError(StreamError):
    """A user's source broke the rules for sources."""


class InvalidOutput(StreamError):
    """An agent gave no valid answer of its `output_type`."""


class Aborted(StreamError):
    """The stream was aborted, so it has no result."""
