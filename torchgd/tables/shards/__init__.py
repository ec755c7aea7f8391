"""A large file's features on disk: shuffled, in shards, and cached."""
