"""What the dashboard measures and how it is written, for runs and ledgers alike."""
