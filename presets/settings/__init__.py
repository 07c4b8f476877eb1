"""The names and forms of settings, in requests and in preset files alike."""
