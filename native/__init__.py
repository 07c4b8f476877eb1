"""The engine: request and event types, libllama, the scheduler, the cache and the samplers."""
