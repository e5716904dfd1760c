"""Live decisions, and the ledger that joins them to rewards that come late."""
