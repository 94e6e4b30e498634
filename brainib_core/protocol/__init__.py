"""The study, the typed requests and replies, and the fixed-point sums."""
