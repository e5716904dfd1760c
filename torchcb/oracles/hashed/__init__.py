"""The sparse model over tokens and their pairs."""
