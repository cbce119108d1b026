"""The `scalegp` command."""
