"""Networks as oracles, trained from a replay memory."""
