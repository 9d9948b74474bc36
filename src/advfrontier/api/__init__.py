"""Each command as a Python function. The engine, and with it torch, is imported only when a run starts."""
