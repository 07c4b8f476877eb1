"""Gets a build of the pinned llama.cpp for this machine: finds, downloads or compiles it."""
