"""One typed description of what users can ask for: as keywords, as flags and in YAML. It needs no torch."""
