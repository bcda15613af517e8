"""How often each exchange waits for a link, which is simulated on one GPU."""
