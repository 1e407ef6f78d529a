"""The Vercel AI SDK's streams and messages, which are read here and never requested."""
