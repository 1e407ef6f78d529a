"""The transport: HTTP through libcurl's multi interface. It knows nothing of models, keys or formats."""
