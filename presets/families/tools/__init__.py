"""Tool calls: how each family of models is told of tools, writes a call and is held to it."""
