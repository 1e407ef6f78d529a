"""Any server-sent event stream."""
