"""What users keep in the data folder: characters, samplers, formats, cards and lorebooks."""
