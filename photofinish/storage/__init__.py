"""Where files go, the cache of artifacts, and files that are replaced atomically."""
