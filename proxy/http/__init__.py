"""Access rules, request bodies, delivery, errors as statuses, and metrics."""
