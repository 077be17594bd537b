"""Serving and offline batches. Only `cluster`, `deployments` and `stage` import Ray."""
