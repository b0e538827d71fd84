"""Property tests are seeded, and never fail on the time that a compilation takes."""

from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
