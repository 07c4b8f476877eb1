"""What differs between model families: chat templates and tool-call syntax."""
