"""Building blocks that know nothing of KV caches: errors, threads, file locks and default folders."""
