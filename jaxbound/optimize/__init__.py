"""The one compiled optax loop, and the source-or-target classifier."""
