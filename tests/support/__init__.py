"""What the tests share: ranks, cases, the oracle, and stand-ins for hardware."""
