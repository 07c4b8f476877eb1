"""The flags and launcher files of llama-server and KoboldCpp, read as Tapster's own."""
