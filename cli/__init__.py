"""The `tapster` command, which puts the APIs and the page on one port."""
