"""From outcomes to rows, from rows to a format's bytes, and from those to a file or a stream."""
