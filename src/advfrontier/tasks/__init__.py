"""The tasks. Each fills a store from a problem and a configuration, on the one engine."""
