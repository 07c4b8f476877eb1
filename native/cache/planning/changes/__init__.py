"""Tells a frontend's routine changes to a prompt from a person's own. Pure, with no model."""
