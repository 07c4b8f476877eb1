"""Edits, renames, copies, exports and deletes what users store. All of it blocks on files."""
