"""Anyone's attack under one query cap, on the same ledger as our own."""
