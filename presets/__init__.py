"""Characters, prompt formats and reply rules: what happens around the engine."""
