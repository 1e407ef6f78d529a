"""Load an endpoint and measure it. It prints nothing: `streamkit bench` shows what it returns."""
