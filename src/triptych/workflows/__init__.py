"""Work that takes many fits: comparing, averaging, validating and segmenting."""
