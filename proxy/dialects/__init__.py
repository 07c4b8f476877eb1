"""The three APIs. Each is a set of field names, its routes and an encoder."""
