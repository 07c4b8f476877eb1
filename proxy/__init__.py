"""The command, its config and the HTTP APIs."""
