"""Engines on Ray: an HTTP server on Ray Serve, and a stage for Ray Data."""

try:
    import ray.data
    import ray.serve  # noqa: F401
except ImportError as error:
    raise ImportError(
        f'burnish.ray needs Ray Serve and Ray Data ({error}); run: pip install "burnish[ray]"'
    ) from error

from burnish._serve.cluster import start
from burnish._serve.deployments import application
from burnish._serve.stage import infer

__all__ = ["application", "infer", "start"]
