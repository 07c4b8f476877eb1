"""Has a local model read what it is likely to be asked next, as background requests."""
