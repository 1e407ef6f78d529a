"""Just enough of an HTTP/2 server (RFC 9113). It writes raw frames, so that a token costs little."""
