"""A ledger behind HTTP. It needs the extra `serve`."""
